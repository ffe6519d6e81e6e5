"""Shortens a process's start, most of which is spent on importing torch and transformers."""

import gc
import sys
from importlib import import_module
from typing import Any, cast


def import_quickly(module: str) -> None:
    """Only a process of Paceline's own may call this, since its transformers can no longer run a model."""
    if "torch" in sys.modules:
        return
    gc.disable()  # Imports allocate millions of objects and free almost none.
    # transformers checks once whether torch is installed. If not, it offers just what Paceline uses, configs and
    # tokenizers, and these no longer import torch's compiler and sympy.
    sys.modules["torch"] = cast(Any, None)
    try:
        import_module("transformers")
    finally:
        del sys.modules["torch"]
    import_module(module)
    gc.freeze()
    gc.enable()
