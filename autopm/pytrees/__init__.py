"""Pytrees with static leaves, and the matching of sharding specs to the leaves of a pytree."""
