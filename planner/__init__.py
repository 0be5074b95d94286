"""Decides how a graph of array operations is spread over a mesh of devices. It never imports JAX."""
