"""shard_size: shards within groups of ranks, and replicates across them."""
