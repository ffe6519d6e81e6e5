"""Tensor parallelism. Rank 0 runs the engine and its drafters, and the others repeat its passes on their shards."""
