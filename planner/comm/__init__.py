"""Schedules of communication: reshards, strips, halos and windows."""
