"""Compute back ends. protocol.py is the interface; reference.py, cpu/ and cuda/ implement it."""
