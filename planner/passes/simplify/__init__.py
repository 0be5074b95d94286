"""Passes that fold, merge, hoist and remove ops."""
