"""Passes that rewrite FFTs."""
