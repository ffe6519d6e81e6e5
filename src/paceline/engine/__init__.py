"""The engine: a step of five stages over a batch of requests, and two ways to drive it. `engine.py` has the step."""
