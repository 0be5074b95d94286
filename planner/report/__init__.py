"""A plan as plain data, and the formats in which people read it: text, JSON, Graphviz and a web page."""
