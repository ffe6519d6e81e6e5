"""Decides how much to draft and to verify. No module here reads a clock, so a simulator can drive them all."""
