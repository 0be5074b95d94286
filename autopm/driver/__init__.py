"""Traces, plans, checks, compiles and caches a function. Start reading at `program.py`."""
