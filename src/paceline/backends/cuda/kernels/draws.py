"""What the sampler's kernels read. A draw is one row of a `SampleBatch`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

MIN_LOGIT = tl.constexpr(-3.4028234e38)  # the lowest finite float32

# The fields of a request's record, each a float64, which holds an address exactly. It begins with a row of
# `settings_table`.
(
    KEY_LOW, KEY_HIGH, TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION_PENALTY, PRESENCE_PENALTY,
    FREQUENCY_PENALTY, MIN_END_POSITION, END_TOKEN_BIAS, POSITION, BIAS, MARKS, NOISE_IDS, SEAT, REQUEST_FIELDS,
) = map(tl.constexpr, range(17))  # fmt: skip
# The fields of a draw, each an int64. MASK is an address, or zero.
ROW, REQUEST, NODE, DEPTH, MASK, DRAW_FIELDS = map(tl.constexpr, range(6))


class Draws(NamedTuple):
    """A `SampleBatch` on the device."""

    # [requests, REQUEST_FIELDS]. The fields from BIAS on are addresses, or zero. If there is a SEAT, the tokens of its
    # text from POSITION on are pending.
    requests: Tensor
    tokens: Tensor  # [requests, nodes]
    parents: Tensor
    draws: Tensor  # [draws, DRAW_FIELDS]
    # These let `rank` leave out a kernel that no draw needs.
    has_edits: bool
    has_filters: bool


class Source(NamedTuple):
    """The first arguments of each kernel."""

    logits: Tensor
    stride: int
    edited: Tensor  # Only the rows that are edited are written. The logits themselves must stay raw, for logprobs.
    requests: Tensor
    draws: Tensor
    vocab_size: int


@triton.jit
def open_draw(logits, stride, edited, requests, draws, vocab_size, index):
    """Returns a draw's fields, its request's record, whether it is edited, and its raw and its edited logits."""
    draw = draws + index * DRAW_FIELDS
    request = requests + tl.load(draw + REQUEST) * REQUEST_FIELDS
    is_edited = (tl.load(request + MARKS) != 0) | (tl.load(draw + MASK) != 0)
    return draw, request, is_edited, logits + tl.load(draw + ROW) * stride, edited + index * vocab_size
