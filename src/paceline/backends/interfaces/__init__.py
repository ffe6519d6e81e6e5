"""The four interfaces that together make a `Backend`."""
