"""Which KV each row sees."""
