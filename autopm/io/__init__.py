"""Reads arguments from files and writes results to files, one block at a time."""
