"""Meshes, layouts and sizes: where elements lie, before there are any ops."""
