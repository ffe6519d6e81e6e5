"""Partial verification (SpecPV): at long context, most steps attend to only a part of a request's KV cache.

Every decision is made here, by a request's `KvView`. The engine only carries out the `KvSelection` that the view
returns, and reports back. Full verification is the special case that selects every block, so it is here too.
"""
