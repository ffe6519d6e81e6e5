"""The target's side of remote drafting."""
