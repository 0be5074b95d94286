"""Particle regions, and the program for one row that is their body."""
