"""Reads GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.

The `gguf` package is imported only inside functions, so that `make gpu-check` runs without it.
"""
