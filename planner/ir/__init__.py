"""The intermediate representation: tensors, a class for each op, graphs, and tools to build and inspect them."""
