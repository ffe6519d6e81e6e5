"""The parts of a start that come before and after `build.py` assembles the engine."""
