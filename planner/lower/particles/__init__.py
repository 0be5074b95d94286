"""Particle regions: how they are found, and the kernels that run them and their strays."""
