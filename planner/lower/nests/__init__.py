"""Lowers loop nests: each becomes a kernel for one device's rows."""
