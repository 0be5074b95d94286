"""The graph: tensors, one class for each op, a builder and a printer."""
