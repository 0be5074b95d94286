"""Analyses of a planned graph: whether it is valid, what it replicates, and how much memory and time it needs."""
