"""Chooses a layout for every tensor, and inserts the traffic that this takes."""
