"""Speculative decoding: the drafters, and the policy that decides how much to draft and to verify.

A round is one step of the engine: the drafter proposes a token tree for each request, the policy picks the nodes that
are likely enough to justify their rows, and the target verifies them in one forward pass. Start at `protocol.py`.
"""
