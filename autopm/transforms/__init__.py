"""Parallel functions under JAX's transformations, and their pytrees."""
