"""A file for each family of JAX primitives."""
