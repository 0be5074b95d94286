"""Keeps particles sorted by cell while a program runs, without the program being able to tell."""
