"""Passes that use what is known of indices while planning."""
