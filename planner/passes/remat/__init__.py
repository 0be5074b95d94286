"""Passes that recompute values instead of storing them, to meet a memory limit."""
