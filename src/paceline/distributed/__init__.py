"""Tensor parallelism.

The driver (rank 0) runs the engine and the drafters. Each worker repeats the driver's forward passes on its own shard.
"""
