"""The drafter's side of remote drafting."""
