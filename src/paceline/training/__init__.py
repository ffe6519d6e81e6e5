"""Trains an EAGLE-3 head for a target model. `run.py` is the entry point."""
