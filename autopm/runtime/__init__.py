"""Plain functions on the blocks of one device, for use inside `shard_map`. They know nothing of graphs."""
