"""What a device does in a round besides its forward passes: it gathers drafts, chooses among them, and commits tokens.

`table.py` is the interface. The other files define its operations in numpy, which is how a host runs them.
"""
