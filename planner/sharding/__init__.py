"""Meshes, layouts and size classes: how arrays are sharded. Nothing here depends on ops or graphs."""
