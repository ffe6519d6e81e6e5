"""The paged KV cache: its groups of layers, who holds each page, the prefix cache, and offloading."""
