"""Drafters, and the policy that decides how much to draft."""
