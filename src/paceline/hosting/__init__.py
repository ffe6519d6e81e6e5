"""Runs an engine for a server that is in another process.

The host's side has the engine, and knows no text. The client's side imports no torch.
"""
