"""Chooses a layout for every tensor. `solve.py` is the place to start reading."""
