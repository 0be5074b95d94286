"""Traces, plans, checks, compiles and caches a function."""
