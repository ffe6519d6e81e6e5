"""Embedding and reranking models, which sentence-transformers runs in a process of their own."""
