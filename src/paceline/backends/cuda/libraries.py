"""Decides which work goes to a kernel library. Each path must first give our own kernel's result, on this very GPU.

Work that a library cannot take, or gets wrong, goes to our own kernel, and the user is told what that costs.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paceline.backends import kv_formats
from paceline.backends.coded_formats import BLOCK_FORMATS
from paceline.backends.cuda import cublas, cudnn, humming, weights
from paceline.backends.cuda.device import Device
from paceline.backends.cuda.kernels.common import FP8, query_dtype
from paceline.backends.cuda.kernels.elementwise import rms_norm
from paceline.backends.cuda.kernels.kv import LayerAttention
from paceline.backends.cuda.kernels.matmul import Matrix, matmul
from paceline.backends.cuda.kernels.routing import group_by_expert
from paceline.backends.cuda.plan import Plan
from paceline.backends.cuda.weights import Stack
from paceline.backends.segments import Segment, SegmentBatch, pages_for, shared_table
from paceline.backends.shapes import LinearShape, Rope
from paceline.backends.weight_formats import FLOAT_DTYPES
from paceline.errors import first_line

_TOLERANCE = 0.02  # of a row's norm, which is a few roundings to bfloat16
# A trial's matrix and its input each repeat a few random rows. No tile lines up with these primes.
_MATRIX_ROWS, _INPUT_ROWS = 251, 13
_COMPILING_THREADS = 16
_SLOW_PRODUCT = (
    "Paceline's own kernel multiplies them, which takes up to 5 times as long, and for AWQ and GPTQ up to 24"
)
_SLOW_FP8 = "Paceline's own kernel does, which takes up to 1.5 times as long"
_SLOW_PREFILL = "Paceline's own kernel does, so attention over a long prompt takes up to 3 times as long"


class _MismatchError(Exception):
    pass


class Libraries:
    def __init__(self, device: Device, notify: Callable[[str], None]) -> None:
        self._device = device
        self._notify = notify
        self._has_passed: dict[Hashable, bool] = {}
        self._notices: set[str] = set()

    def checked(self, stacks: Sequence[Stack]) -> list[Stack]:
        """Returns the stacks as they are to be packed."""
        self.check(stacks)
        return self.expected(stacks)

    def expected(self, stacks: Sequence[Stack]) -> list[Stack]:
        """The same with no new trial. Humming is assumed to pass those that it has not had."""
        result = []
        for stack in stacks:
            if stack.packing and not self._has_passed.get(_key(stack), True):
                result += [Stack([shape], stack.num_experts, None) for shape in stack.shapes]
            else:
                result.append(stack._replace(takes_cublas=self._has_passed.get(_key(stack), False)))
        return result

    def check(self, stacks: Iterable[Stack]) -> None:
        """Tries each path that is new. Humming takes seconds to compile one, so they are compiled side by side."""
        new = {_key(stack): stack for stack in stacks if _key(stack) not in self._has_passed}
        trials: dict[Hashable, Callable[[], None]] = {}
        with ThreadPoolExecutor(_COMPILING_THREADS) as compilers:
            for key, stack in new.items():
                shape = stack.shapes[0]
                if stack.packing:
                    trials[key] = self._start_humming_trial(stack, compilers)
                elif shape.format in FLOAT_DTYPES or not shape.is_multiplied:
                    continue
                elif shape.format not in ("fp8", "fp8_rows"):
                    self._say(self._why_not_humming(shape) + f". {_SLOW_PRODUCT}.")
                elif self._device.has_libraries and not stack.num_experts and not shape.is_lm_head:
                    # cuBLAS gives bfloat16, which is too coarse for logits.
                    trials[key] = partial(_try_cublas, self._device, shape)
            for key, trial in trials.items():
                names = " and ".join(dict.fromkeys(shape.format for shape in new[key].shapes))
                if new[key].packing:
                    self._run(key, trial, f"Humming cannot take some {names} matrices", _SLOW_PRODUCT)
                else:
                    self._run(key, trial, f"cuBLAS cannot take large products of some {names} matrices", _SLOW_FP8)

    def has_cudnn(self, cache: Tensor, num_heads: int) -> bool:
        if not self._device.has_libraries or query_dtype(cache) == torch.float32:
            return False
        if (key := (num_heads, *cache.shape[2:], cache.dtype)) not in self._has_passed:
            subject = f"cuDNN cannot take attention heads of {cache.shape[5]}"
            self._run(key, partial(_try_cudnn, self._device, cache, num_heads), subject, _SLOW_PREFILL)
        return self._has_passed[key]

    def _start_humming_trial(self, stack: Stack, compilers: ThreadPoolExecutor) -> Callable[[], None]:
        def compiled() -> _HummingTrial:
            with self._device.as_current():
                return _HummingTrial(self._device, stack)

        future = compilers.submit(compiled)
        return lambda: future.result().compare()

    def _run(self, key: Hashable, trial: Callable[[], None], subject: str, consequence: str) -> None:
        try:
            trial()
            self._has_passed[key] = True
        except Exception as error:  # A library may fail to import, to compile or to launch in any way.
            self._has_passed[key] = False
            self._say(f"Warning: {subject} ({first_line(error)}). {consequence}.")

    def _why_not_humming(self, shape: LinearShape) -> str:
        if not self._device.has_humming:
            return "Quantized matrices need Humming, from Paceline's extra `cuda`, and a GPU that runs it"
        return f"Humming has no kernel for {shape.format} matrices with {shape.stored_inputs:,} inputs"

    def _say(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self._notify(notice)


class _HummingTrial:
    """A matrix of the stack's own shape with random weights, so that the very kernels that will run are tried."""

    def __init__(self, device: Device, stack: Stack) -> None:
        assert stack.packing
        self._device, self._stack, self._packing = device, stack, stack.packing
        self._patterns = [_random_rows(device, shape) for shape in stack.shapes]
        self._x = _random(device, _INPUT_ROWS, stack.packing.inputs).to(stack.packing.dtype)
        self._matrix = humming.HummingMatrix(device, stack.packing, self._blocks())
        self._matrix.compile()

    def compare(self) -> None:
        device, num_experts = self._device, self._packing.num_experts
        # Rounding to the format is repeatable, so both kernels get the same weights.
        references = [
            matmul(
                rms_norm(self._x, None, torch.bfloat16),
                _own_matrix(device, shape, rows),
                torch.float32,
                device.counters,
            )
            for shape, rows in zip(self._stack.shapes, self._patterns, strict=True)
        ]
        for num_rows in 1, *(bound + 1 for bound in self._packing.buckets[:-1]):
            row = torch.arange(num_rows, device=device.torch)
            experts, groups = (row * _MATRIX_ROWS + 1) % max(num_experts, 1), None
            if num_experts:
                groups = group_by_expert(experts.int(), num_experts, self._matrix.block_rows_for(num_rows))
            actual = self._matrix.multiply(self._x[row % _INPUT_ROWS], groups)
            expected = [
                reference[row[:, None] % _INPUT_ROWS, self._pattern_rows(experts[:, None], shape.outputs)]
                for reference, shape in zip(references, self._stack.shapes, strict=True)
            ]
            _compare(actual, torch.cat(expected, 1))

    def _blocks(self) -> Iterator[tuple[str, Tensor]]:
        for expert in range(max(self._packing.num_experts, 1)):
            for shape, pattern in zip(self._stack.shapes, self._patterns, strict=True):
                for rows in self._pattern_rows(expert, shape.outputs).split(2**24 // shape.stored_inputs):  # type: ignore[no-untyped-call]
                    yield shape.format, pattern[rows]

    def _pattern_rows(self, expert: int | Tensor, num_outputs: int) -> Tensor:
        return (expert + torch.arange(num_outputs, device=self._device.torch)) % _MATRIX_ROWS


def _try_cublas(device: Device, shape: LinearShape) -> None:
    if shape.outputs % cublas.ALIGNMENT or shape.stored_inputs % cublas.ALIGNMENT:
        raise _MismatchError(f"{shape.outputs:,} by {shape.stored_inputs:,} are not multiples of {cublas.ALIGNMENT}")
    rows = _random(device, _MATRIX_ROWS + -_MATRIX_ROWS % cublas.ALIGNMENT, shape.stored_inputs)
    matrix = _own_matrix(device, replace(shape, format="fp8"), rows)
    x = rms_norm(_random(device, cublas.MIN_ROWS, shape.stored_inputs), None, FP8)
    few = x._replace(values=x.values[:_INPUT_ROWS])
    _compare(cublas.multiply_fp8(x, matrix)[:_INPUT_ROWS], matmul(few, matrix, torch.float32, device.counters))


def _try_cudnn(device: Device, like: Tensor, num_heads: int) -> None:
    """Computes a chunk that has a context before it and that starts at no round slot, by both kernels."""
    seq_len, num_rows = cudnn.MIN_SLOTS + cudnn.MIN_ROWS + 3, cudnn.MIN_ROWS + 1
    cache = kv_formats.new_cache_like(like, 1, pages_for(seq_len))
    num_kv_heads, head_dim = cache.shape[2], cache.shape[5]
    table = shared_table(range(pages_for(seq_len))[::-1])
    attention = LayerAttention(head_dim**-0.5, None, Rope(()), None, None, None, is_causal=True)
    qkv = _random(device, seq_len, (num_heads + 2 * num_kv_heads) * head_dim).to(query_dtype(cache))

    def plan(num_rows: int, has_cudnn: bool) -> Plan:
        segments = SegmentBatch.of([Segment([0] * num_rows, range(num_rows), seq_len, table)])
        return Plan(device, cache, segments, num_heads, None, has_cudnn=lambda: has_cudnn)

    plan(seq_len, False).write_kv(qkv[:, num_heads * head_dim :].contiguous(), 0, attention)
    _compare(*(plan(num_rows, has_cudnn).attend(qkv[-num_rows:], 0, attention) for has_cudnn in (True, False)))


def _key(stack: Stack) -> Hashable:
    shapes = ((one.format, one.outputs, one.stored_inputs, one.is_lm_head) for one in stack.shapes)
    return stack.num_experts, stack.packing, *shapes


def _own_matrix(device: Device, shape: LinearShape, rows: Tensor) -> Matrix:
    plain = LinearShape(len(rows), shape.stored_inputs, shape.format)
    table = weights.pack(device, plain, [Stack([plain], 0, None)], [[rows]], None).table
    assert table
    return table


def _random_rows(device: Device, shape: LinearShape) -> Tensor:
    if coded := BLOCK_FORMATS.get(shape.format):
        generator = torch.Generator().manual_seed(0)
        return coded.random_rows(_MATRIX_ROWS, shape.stored_inputs, generator).to(device.torch)
    return _random(device, _MATRIX_ROWS, shape.stored_inputs) / 50


def _random(device: Device, *shape: int) -> Tensor:
    """It has a generator of its own, since the program's random numbers are not ours to use."""
    return torch.randn(shape, device=device.torch, generator=torch.Generator(device.torch).manual_seed(sum(shape)))


def _compare(actual: Tensor, expected: Tensor) -> None:
    error = float(((actual.float() - expected).norm(dim=1) / expected.float().norm(dim=1)).max())
    if not error < _TOLERANCE:
        raise _MismatchError(f"its result is off by {error:.0%}")
