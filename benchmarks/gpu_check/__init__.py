"""`make gpu-check`: tests and timings for one short run on a GPU, with no network and no weights.

A stage is a function that takes a `Scale` and yields rows of figures. It raises if one of its checks fails.
"""
