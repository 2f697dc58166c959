"""The step: the user's optimizer on this rank's shards."""
