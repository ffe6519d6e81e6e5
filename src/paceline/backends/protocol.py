"""What a back end does for the decoder. It owns the layout of weights, activations and KV."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# Opaque: only the back end that made one can look inside it.
Activations: TypeAlias = Any  # [rows, width]
Linear: TypeAlias = Any
Experts: TypeAlias = Any  # matrices of one shape
Norm: TypeAlias = Any
KvCache: TypeAlias = Any
Attention: TypeAlias = Any  # one layer's attention settings
AttentionPlan: TypeAlias = Any
Indices: TypeAlias = Any  # a sequence of integers, or a back end's copy of one

PageTable: TypeAlias = NDArray[np.int32]  # [1 or layers, 1 or kv_heads, pages]

Activation = Literal["silu", "gelu_tanh"]  # gelu_tanh is gelu_pytorch_tanh in transformers

NO_TOKEN = -1
PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def default_attention_scale(head_dim: int) -> float:
    """Returns 1 / sqrt(head_dim), with each step rounded to float32. Rounding it otherwise would change logits."""
    return float(np.float32(1) / np.sqrt(np.float32(head_dim)))


def shared_table(pages: Sequence[int]) -> PageTable:
    """The same pages for every layer and KV head."""
    return np.array(pages, dtype=np.int32).reshape(1, 1, -1)


@dataclass(frozen=True)
class Traits:
    """What suits the hardware."""

    step_rows: int  # the default of max_num_batched_tokens
    most_kv_bytes: int  # by default, unless one context needs more
    working_bytes: int  # for activations, and blocks of weights on their way in
    probe_rows: int  # with this many pages, enough attention to time
    probe_pages: int
    kv_follows_weights: bool = False  # in its 16-bit type, which is otherwise float16
    warm_up: Sequence[tuple[int, int]] = ()  # the rows and segments of passes that are slow the first time


@dataclass(frozen=True)
class LinearShape:
    outputs: int
    inputs: int
    format: str  # float32, float16, bfloat16 or int8
    # If set, the matrix is gated: its result is activation(first half of the outputs) * second half.
    activation: Activation | None = None


@dataclass(frozen=True)
class Routing:
    """A row goes to its `active` likeliest experts, which are weighted by the softmax over all or over those."""

    active: int
    renormalizes: bool


@dataclass(frozen=True)
class KvShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    format: str


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair (i, i + head_dim / 2)
    scale: float = 1.0


@dataclass(frozen=True)
class Retrieval:
    """Asks a pass for the `count` best of a segment's `blocks`, in each layer and KV head. A block is a page's tokens.

    The judges are the tree's rows and the `chain_rows` before them. Their scores are reduced by mean, by max, or to
    that of the last row before the tree, and then averaged over the heads of a group. A block then takes the best
    score of itself and the `lookahead` blocks before it, since a model that copies reads on.
    Ties go to the later block.

    With no `summary_pages`, a score is the attention that the block gets. With them it is the larger of the query's
    products with the element-wise maximum and minimum of the block's keys. Those are kept in the pages, 16 blocks to
    each, and the pass adds them for the blocks from `summarized` on.
    """

    blocks: range
    count: int
    chain_rows: int
    reduction: str = "mean"
    summary_pages: Sequence[int] = ()
    summarized: int = 0
    lookahead: int = 0


@dataclass(frozen=True)
class Segment:
    """One sequence's rows in a ragged batch.

    The rows take the last of the `seq_len` slots that `pages` hold. The last len(parents) slots form a tree, in
    which -1 is the slot before it; the tree may begin among slots that earlier passes wrote. A row sees every
    slot before the tree, up to its own, and its ancestors.
    """

    token_ids: Sequence[int]
    positions: Sequence[int]
    seq_len: int
    pages: PageTable
    parents: Sequence[int] = ()
    logit_rows: int = 1  # how many of the last rows need logits
    # For each entry of a table by layer, the layer whose part of that page is meant, if not the reader's own.
    source_layers: PageTable | None = None
    retrieval: Retrieval | None = None


def check_sliding_window(segments: Sequence[Segment], sliding_window: int | None) -> None:
    """Raises ValueError unless `Backend.plan` can take these segments with this window."""
    if sliding_window is None:
        return
    if sliding_window < 1:
        raise ValueError("a sliding window must hold at least one token")
    if any(segment.retrieval or segment.source_layers is not None for segment in segments):
        raise ValueError("a layer with a sliding window takes neither a retrieval nor source_layers")


class Rows(NamedTuple):
    """All that a pass reads of its segments."""

    token_ids: Indices
    logit_rows: Indices
    plans: Sequence[AttentionPlan]  # one for each KV cache group

    @classmethod
    def of(cls, segments: Sequence[Segment], plans: Sequence[AttentionPlan]) -> Rows:
        token_ids: list[int] = []
        logit_rows: list[int] = []
        for segment in segments:
            token_ids += segment.token_ids
            logit_rows += range(len(token_ids) - segment.logit_rows, len(token_ids))
        return cls(token_ids, logit_rows, plans)


class Outputs(NamedTuple):
    of_logit_rows: Sequence[Activations]
    of_all_rows: Sequence[Activations] = ()


Program: TypeAlias = Callable[..., Outputs]  # of the rows, then any inputs


@dataclass(frozen=True)
class SampleSpec:
    """How to pick a token from one row of logits: the best logit + temperature * noise(key, token id)."""

    row: int
    noise_key: int = 0
    temperature: float = 0.0
    top_k: int = 0  # the filters apply in the order min_p, top_k, top_p
    top_p: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)  # added first; minus infinity bans a token
    repeated: Sequence[int] = ()  # distinct tokens, then moved away from the top by repetition_penalty
    repetition_penalty: float = 1.0
    penalties: Mapping[int, float] = field(default_factory=dict)  # subtracted last
    allowed: bytes = b""  # a bit for each token, lowest first; empty allows all


# For one draw: (token, share), best first. Empty if no token has a finite logit.
Ranking: TypeAlias = list[tuple[int, float]]


class ProgramRunner:
    """Runs one model's passes over one cache. A back end may have its own, which records and replays them."""

    def run(self, program: Program, rows: Rows, inputs: Sequence[Activations] = (), variant: Hashable = ()) -> Outputs:
        """Each input has all the rows.

        A variant's operations must always be the same, and none may take anything from the host or give it anything.
        """
        return program(rows, *inputs)


class KvStore(Protocol):
    """Bytes for offloaded KV: a file beside a CPU, or the host's memory beside a GPU."""

    size: int

    def grow(self, size: int) -> None:
        """Raises FileError if there is no room."""

    def shrink(self, size: int) -> None: ...

    def close(self) -> None: ...


class KvMover(Protocol):
    """Between a cache and its offload store. Each copy comes after the work that is queued."""

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        """Begins to fill one layer's part of each page. Work that is queued after a call of the result sees that."""

    def store(self, page: int, offset: int) -> None:
        """All layers, one after the other."""

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        """Within the cache: fills a layer's part of `targets` from places that are given as [kv_heads, targets]."""


class Backend(Protocol):
    name: str
    traits: Traits
    device: torch.device

    def free_bytes(self, local_ranks: int) -> int:
        """What this process may take, if that many on its host are about to load their parts."""

    def linear_bytes(self, shape: LinearShape) -> int: ...

    def page_bytes(self, shape: KvShape) -> int: ...

    def new_linear(self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None = None) -> Linear:
        """`rows` are consecutive blocks of the [outputs, inputs] matrix, so that it is never in memory whole."""

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[torch.Tensor]]) -> Experts:
        """Each as for `new_linear`."""

    def new_norm(self, weight: torch.Tensor, epsilon: float) -> Norm: ...

    def new_attention(
        self, *, scale: float, rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None
    ) -> Attention: ...

    def new_cache(self, shape: KvShape, pages: int) -> KvCache: ...

    def new_indices(self, values: NDArray[np.int32]) -> Indices: ...

    def new_runner(self) -> ProgramRunner: ...

    def new_store(self, place: str) -> KvStore:
        """For offloaded KV, from the option kv_offload."""

    def new_mover(self, cache: KvCache, store: KvStore) -> KvMover: ...

    def plan(
        self, cache: KvCache, segments: Sequence[Segment], *, num_heads: int, sliding_window: int | None = None
    ) -> AttentionPlan:
        """Prepares what the attention of all layers shares."""

    def embed(self, table: Linear, token_ids: Indices) -> Activations: ...

    def embed_part(self, table: Linear, token_ids: Indices, own: range) -> Activations:
        """The table has only the tokens in `own`, and the others give zeros."""

    def take_rows(self, x: Activations, rows: Indices) -> Activations: ...

    def stack_rows(self, parts: Sequence[Activations]) -> Activations: ...

    def join_columns(self, parts: Sequence[Activations]) -> Activations: ...

    def scatter_columns(self, x: Activations, columns: Indices, width: int) -> Activations:
        """Puts each column at its place in `columns`, and minus infinity everywhere else."""

    def normalize(self, x: Activations, norm: Norm | None) -> Activations:
        """rms_norm(x), or x itself with no norm."""

    def linear(
        self, x: Activations, weight: Linear, norm: Norm | None = None, residual: Activations | None = None
    ) -> Activations:
        """residual + weight(rms_norm(x))"""

    def mix_experts(
        self,
        x: Activations,
        router_logits: Activations,
        routing: Routing,
        gate_up: Experts,
        down: Experts,
        residual: Activations | None = None,
    ) -> Activations:
        """residual + the weighted sum of down(gate_up(x)) over each row's experts"""

    def attend(self, qkv: Activations, plan: AttentionPlan, layer: int, attention: Attention) -> Activations:
        """Norms and rotates Q and K, writes K and V into the rows' slots, and attends."""

    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int) -> NDArray[np.int32]:
        """What a segment's retrieval found in a layer that has attended: each KV head's blocks in turn, rising."""

    def copy_slots(self, cache: KvCache, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies KV in every layer, pair by pair. A slot is page * 16 + offset."""

    def sample(
        self,
        logits: Activations,
        vocab_size: int,
        sample_specs: Sequence[SampleSpec],
        count: int = 1,
        spread: float = 0.0,
    ) -> list[Ranking]:
        """Ranks the first `vocab_size` tokens by noisy score.

        Gives up to `count` for each draw, with their shares of softmax(score / spread), leaving out any that
        are more than ten spreads behind. With no spread there is only the winner, an exact sample.
        """

    def from_host(self, values: NDArray[np.float32]) -> Activations: ...

    def to_host(self, x: Activations) -> NDArray[np.float32]: ...

    def to_tensor(self, x: Activations) -> torch.Tensor:
        """On `device`, for torch.distributed. It may be x's own memory."""

    def from_tensor(self, values: torch.Tensor) -> Activations: ...

    def synchronize(self) -> None:
        """Waits for queued work. Reading a result does so too."""
