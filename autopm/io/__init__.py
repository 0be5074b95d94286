"""Reads arguments from files and writes results to files, block by block."""
