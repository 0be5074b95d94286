"""The rules that translate JAX's primitives into ops, with one file for each family of primitives."""
