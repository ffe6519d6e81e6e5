"""Decides how much to draft and to verify.

Gains and costs share one unit, the token. A draft node gains its probability of being accepted, and a second of time
costs the tokens that the batch would have generated in it. Nothing here reads a clock, so the simulator can run it.
"""
