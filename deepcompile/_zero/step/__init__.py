"""optimizer.step(), on this rank's shards."""
