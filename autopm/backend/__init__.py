"""The back end, which translates a plan into a `shard_map` program."""
