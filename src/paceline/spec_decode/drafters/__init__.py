"""The drafters that run in the target's process."""
