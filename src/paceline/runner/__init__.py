"""A model with its KV cache: running its forward passes, timing them, and warming them up."""
