"""From a plan to a `shard_map` program."""
