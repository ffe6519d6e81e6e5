"""Removes repeated work from Triton's interpreter, which runs the CUDA kernels in the tests. No result changes.

The kernels' tiles are tiny there, so nearly all of the time goes into deriving the same types again and again.
"""

import inspect
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

# Triton casts these as numpy does. The others take its own path.
_PLAIN_TYPES = tl.int1, tl.int32, tl.int64, tl.float32, tl.float64
_OPERATORS = {
    "__add__": np.add,
    "__radd__": np.add,
    "__sub__": np.subtract,
    "__mul__": np.multiply,
    "__rmul__": np.multiply,
    "__and__": np.bitwise_and,
    "__or__": np.bitwise_or,
    "__mod__": np.fmod,
    "__floordiv__": lambda x, y: (x - np.fmod(x, y)) // y,  # rounds toward zero
    "__lt__": np.less,
    "__le__": np.less_equal,
    "__gt__": np.greater,
    "__ge__": np.greater_equal,
    "__eq__": np.equal,
}


@cache
def speed_up():
    # The interpreter computes an overflow check for each integer operation, but acts on it only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_the_language_once()
    _launch_in_place()
    _cache_numpy_types()
    _share_block_types()
    _shorten_operators()
    _shorten_functions()


def _patch_the_language_once():
    """The interpreter scans all of triton.language at every launch, and at every call of a device function."""
    for language in tl, tl.core:
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": language}))
    patches = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: patches


def _launch_in_place():
    """A launch inspects its kernel anew, and copies its arguments to the host and back, where they are already."""
    interpreter.GridExecutor._init_args_hst = lambda executor, arguments, keywords: (arguments, keywords)
    interpreter.GridExecutor._restore_args_dev = lambda executor, *copies: None
    inspected = {name: cache(getattr(inspect, name)) for name in ("getfullargspec", "get_annotations")}
    interpreter.inspect = SimpleNamespace(**vars(inspect) | inspected)


def _cache_numpy_types():
    """The interpreter builds its table of types again for every value."""
    numpy_type, known = interpreter._get_np_dtype, {}

    def lookup(triton_type):
        scalar = triton_type.scalar
        if scalar.name not in known:
            known[scalar.name] = numpy_type(scalar)
        return known[scalar.name]

    interpreter._get_np_dtype = lookup


def _share_block_types():
    """Every value builds and checks its type and its shape anew. Neither changes once it is made."""
    new_type, new_tensor, types, tensors = tl.block_type.__init__, tl.tensor.__init__, {}, {}

    def init_type(block_type, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in types:
            new_type(block_type, element_ty, shape)
            types[key] = vars(block_type)
        block_type.__dict__ = types[key]

    def init_tensor(tensor, handle, type):
        if type.name not in tensors:
            new_tensor(tensor, None, type)
            tensors[type.name] = vars(tensor)
        tensor.__dict__ = tensors[type.name].copy()
        tensor.handle = handle

    tl.block_type.__init__, tl.tensor.__init__ = init_type, init_tensor


def _shorten_operators():
    """An operator checks, casts and broadcasts its operands in many calls, with the same outcome for equal types."""
    for name, function in _OPERATORS.items():
        setattr(tl.tensor, name, _shortened(getattr(tl.tensor, name), function))


def _shorten_functions():
    """So do the functions that the kernels call most."""
    for owner, name, make_shortcut in (
        (tl, "load", _load_shortcut),
        (tl, "where", _where_shortcut),
        (tl, "arange", _arange_shortcut),
        (tl.tensor, "to", _cast_shortcut),
        (tl.tensor, "__getitem__", _index_shortcut),
    ):
        setattr(owner, name, _with_shortcuts(getattr(owner, name), make_shortcut))


def _with_shortcuts(builtin, make_shortcut):
    """As `_shortened`, for any arguments. `make_shortcut` takes the first result and its arguments."""
    shortcuts = {}

    def apply(*arguments, _semantic=None, **keywords):
        values = (*arguments, *keywords.values())
        key = (*keywords, *[value.type.name if type(value) is tl.tensor else repr(value) for value in values])
        if shortcut := shortcuts.get(key):
            return shortcut(*arguments, **keywords)
        result = builtin(*arguments, **keywords)
        if key not in shortcuts:
            shortcuts[key] = shortcut = make_shortcut(result, *arguments, **keywords)
            if shortcut:
                data = shortcut(*arguments, **keywords).handle.data
                np.testing.assert_array_equal(data, result.handle.data, strict=True)
        return result

    return apply


def _like(result):
    """Returns a function that makes a tensor of this one's type from an array."""
    result_type, scalar_type = result.type, result.type.scalar
    return lambda values: tl.tensor(interpreter.TensorHandle(values, scalar_type), result_type)


def _reader(operand, result):
    """Returns a function that gives such an operand's values in the result's type, or None if that is not plain."""
    if type(operand) is tl.tensor:
        return (lambda tensor: tensor.handle.data) if operand.dtype == result.dtype else None
    if result.dtype not in _PLAIN_TYPES:
        return None
    semantic = interpreter.interpreter_semantic
    constant = semantic.cast(semantic.to_tensor(operand), result.dtype).handle.data
    return lambda _: constant


def _load_shortcut(result, pointer, mask=None, other=None, **hints):
    read_other = _reader(0 if other is None else other, result)
    if hints or not read_other or result.dtype == tl.int1 or not (mask is None or type(mask) is tl.tensor):
        return None
    like, shape, numpy_type = _like(result), result.handle.data.shape, result.handle.data.dtype
    everywhere = np.ones(shape, bool)

    def spread(values):
        if values.shape == shape:
            return values
        (whole := np.empty(shape, values.dtype))[:] = values
        return whole

    def load(pointer, mask=None, other=None):
        loaded = everywhere if mask is None else spread(mask.handle.data)
        return like(
            interpreter._interpreter.load(spread(pointer.handle.data), loaded, spread(read_other(other)), numpy_type)
        )

    return load


def _where_shortcut(result, condition, x, y):
    like, read_x, read_y = _like(result), _reader(x, result), _reader(y, result)
    # A constant is made in the type of the other operand, which for these is the same as casting it.
    if not (read_x and read_y and type(condition) is tl.tensor and condition.dtype == tl.int1):
        return None
    if result.dtype not in (tl.int1, tl.int32, tl.int64, tl.float32):
        return None
    return lambda condition, x, y: like(np.where(condition.handle.data, read_x(x), read_y(y)))


def _arange_shortcut(result, start, end):
    like, values = _like(result), result.handle.data.copy()
    return None if tl.tensor in (type(start), type(end)) else lambda start, end: like(values.copy())


def _cast_shortcut(result, x, dtype, *modes, **named_modes):
    if modes or named_modes or x.dtype not in _PLAIN_TYPES or result.dtype not in _PLAIN_TYPES:
        return None
    like, numpy_type = _like(result), result.handle.data.dtype
    return lambda x, dtype: like(x.handle.data.astype(numpy_type, copy=False))


def _index_shortcut(result, x, index):
    """An index only adds axes of length 1."""
    like, shape = _like(result), result.handle.data.shape
    return lambda x, index: like(x.handle.data.reshape(shape))


def _shortened(operator, function):
    """Triton's own operator runs the first time that it meets a pair of types, and the shortcut must agree with it."""
    shortcuts = {}

    def apply(x, y, _semantic=None):
        y = y.value if type(y) is tl.constexpr else y
        is_tensor = type(y) is tl.tensor
        key = (x.type.name, y.type.name) if is_tensor else (x.type.name, type(y), repr(y))
        if shortcut := shortcuts.get(key):
            return shortcut(x, y)
        result = operator(x, y)
        if key not in shortcuts:
            shortcuts[key] = shortcut = _shortcut(function, x, y, result.type)
            if shortcut:
                np.testing.assert_array_equal(shortcut(x, y).handle.data, result.handle.data, strict=True)
        return result

    return apply


def _shortcut(function, x, y, result_type):
    """Returns the operator for operands of these types, in numpy alone, or None if that would not be plain."""
    is_pointer, is_tensor = x.dtype.is_ptr(), type(y) is tl.tensor
    if (is_tensor and y.dtype not in _PLAIN_TYPES) or not (is_pointer or x.dtype in _PLAIN_TYPES):
        return None
    if is_pointer:
        if function is not np.add:
            return None
        numpy_type, width = np.uint64, max(1, x.dtype.element_ty.primitive_bitwidth // 8)

        def function(pointers, offsets):
            return pointers + width * offsets

    semantic = interpreter.interpreter_semantic
    _, cast_y = semantic.binary_op_type_checking_impl(x, y, allow_lhs_ptr=True)
    if not is_pointer:
        if cast_y.dtype == tl.int1 and function not in (np.bitwise_and, np.bitwise_or):
            return None
        numpy_type = cast_y.handle.data.dtype
    constant = cast_y.handle.data.ravel()[:1].astype(numpy_type)
    scalar_type = result_type.scalar

    def shortcut(x, y):
        other = y.handle.data.astype(numpy_type, copy=False) if is_tensor else constant
        values = function(x.handle.data.astype(numpy_type, copy=False), other)
        return tl.tensor(interpreter.TensorHandle(values, scalar_type), result_type)

    return shortcut
