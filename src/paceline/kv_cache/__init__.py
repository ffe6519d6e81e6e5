"""KV pages: who holds them, and which can be reused."""
