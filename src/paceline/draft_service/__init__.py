"""The drafter's side of remote drafting.

The drafter is an ordinary server, and its *local* requests are those of its HTTP users. Its engine gives each step to
draft work, to local requests or to both. Start at `service.py`.
"""
