"""Finds a model's files, checks that the model fits in memory, and reads its weights and its tokenizer."""
