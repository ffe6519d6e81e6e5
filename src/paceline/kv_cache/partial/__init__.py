"""Partial verification (SpecPV): at long context, most steps attend to only a part of a request's KV cache.

The engine sees this package through `KvView` alone. A request under full verification has a `FullView`.
"""
