"""The adapter for cuDNN's attention, which takes the chunks of long prompts.

cuDNN needs contiguous KV, and plans for about 50 ms whenever it meets a new pair of lengths. So a chunk is computed as
a few products of round sizes, whose results are merged:

- a causal square, from a multiple of _CONTEXT_UNIT to past the chunk's end, with queries of zeros around the chunk's;
- one for each power of two in the length of the context before that, up to _MAX_UNITS.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.cuda.kernels.attention import Attended, merge_into
from paceline.backends.cuda.kernels.kv import LayerAttention, gather
from paceline.backends.cuda.layout import Layout, LongChunk

_CONTEXT_UNIT = 2048
_MAX_UNITS = 16  # in one product, so that the gathered KV fits the workspace at any context
_ROW_UNIT = 512
MIN_ROWS = 512
MIN_SLOTS = 2048  # With less, gathering and launching take what cuDNN would gain.


def attend(
    queries: Tensor,
    cache: Tensor,
    layout: Layout,
    chunk: LongChunk,
    layer: int,
    attention: LayerAttention,
    out: Attended,
) -> None:
    """Fills the chunk's rows of `out`. The cache must hold their KV already."""
    num_rows = chunk.rows.stop - chunk.rows.start
    num_earlier, lead = divmod(chunk.seq_len - num_rows, _CONTEXT_UNIT)
    side, padded_rows = _rounded_up(lead + num_rows), _rounded_up(num_rows)
    queries, out = queries[chunk.rows], Attended(out.values[chunk.rows], out.log_sums[chunk.rows])
    if (size := max(side, lead + padded_rows)) > num_rows:
        queries = functional.pad(queries, (0, 0, 0, 0, lead, size - lead - num_rows))

    if attention.sinks is not None:  # They are a first part, whose values are zeros.
        out.values.zero_()
        out.log_sums.copy_(attention.sinks)
    start, scale = num_earlier * _CONTEXT_UNIT, attention.scale
    kv_of = partial(gather, cache, layout, chunk.segment, layer)
    values, log_sums = _attention(queries[:side], kv_of(range(start, start + side)), scale, is_causal=True)
    merge_into(out, Attended(values[lead:], log_sums[lead:]), 1 / math.log(2), is_first=attention.sinks is None)
    while start:
        slots = range(start - min(start & -start, _MAX_UNITS * _CONTEXT_UNIT), start)
        part = _attention(queries[lead : lead + padded_rows], kv_of(slots), scale, is_causal=False)
        merge_into(out, part, 1 / math.log(2), is_first=False)
        start = slots.start


def _attention(queries: Tensor, kv: Tensor, scale: float, *, is_causal: bool) -> Attended:
    """Takes [tokens, heads, head_dim], with grouped heads as they are. The log-sums are natural ones."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (queries, *kv))
    values, log_sums, *_ = torch._scaled_dot_product_cudnn_attention(
        query, key, value, None, True, 0.0, is_causal, False, scale=scale
    )
    return Attended(values[0].transpose(0, 1), log_sums.reshape(-1, len(queries)).T)


def _rounded_up(num_rows: int) -> int:
    return num_rows + -num_rows % _ROW_UNIT
