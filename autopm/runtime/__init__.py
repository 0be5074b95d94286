"""Plain functions on one device's blocks, for use inside `shard_map`. They know nothing about graphs or ops."""
