"""The two interpreters of row programs: XLA's loop over tiles, and generated code."""
