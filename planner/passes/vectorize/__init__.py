"""Passes that turn loops over particles or chunks into operations on all rows."""
