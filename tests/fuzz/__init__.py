"""Seeded random programs, each compared with its own result on one device."""
