"""Removes repeated work from Triton's interpreter, which runs the CUDA kernels in the tests. No result changes."""

from dataclasses import replace
from functools import cache

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # The interpreter computes an overflow check for each integer operation, but acts on it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once_per_launch()
    _cache_numpy_types()


def _patch_the_language_once_per_launch():
    """The interpreter scans all of triton.language at every call of a device function, such as tl.max."""
    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patches_by_module = {}

    def launch_afresh(executor, *arguments, **keywords):
        patches_by_module.clear()  # the previous launch has undone its patches
        return launch(executor, *arguments, **keywords)

    def patch_once(function):
        if function.__module__ not in patches_by_module:
            patches_by_module[function.__module__] = patch_language(function)
        return patches_by_module[function.__module__]

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang = patch_once


def _cache_numpy_types():
    """The interpreter builds its table of types again for every value."""
    numpy_type = interpreter._get_np_dtype
    cached = cache(numpy_type)

    def lookup(triton_type):
        scalar = triton_type.scalar
        return numpy_type(scalar) if isinstance(scalar, tl.pointer_type) else cached(scalar)

    interpreter._get_np_dtype = lookup
