"""A plan as plain data, and the forms in which people read it: text, JSON, Graphviz and a web page."""
