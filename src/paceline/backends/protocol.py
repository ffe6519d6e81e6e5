"""The operations that a model is built from, which every compute back end implements.

A back end owns the layout of weights, activations and the KV cache. A model holds them only as opaque handles.

One forward pass goes like this. The batch is a list of `Segment`s, whose rows (tokens) lie one after another with no
padding. `Backend.plan` turns the segments into attention metadata, once for each KV cache group. The model then
calls `embed`, `linear`, `attend` and so on for each layer, and `sample` picks tokens from the logits.

Operations may be queued, as on a CUDA stream. Only those that return values to the host wait for the queue.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

# These handles are opaque: only the back end that made one can look inside it.
Activations: TypeAlias = Any  # a [rows, width] matrix, with one row for each token
Linear: TypeAlias = Any  # a weight matrix and its optional bias
Experts: TypeAlias = Any  # one weight matrix for each expert, all of one shape
Norm: TypeAlias = Any  # the weight and epsilon of an RMSNorm
Attention: TypeAlias = Any  # one layer's softmax scale, rope, and norms of Q and K
KvCache: TypeAlias = Any  # the pages of one KV cache group
AttentionPlan: TypeAlias = Any  # the attention metadata of one KV cache group in one forward pass
Indices: TypeAlias = Any  # a sequence of integers, or a back end's copy of one

# A request's page numbers (vLLM's block table), as [layers, kv_heads, pages]. Either of the first two axes may have
# a length of one, and is then shared. They differ only where each layer and KV head attends to blocks of its choice.
PageTable: TypeAlias = NDArray[np.int32]

Activation = Literal["silu", "gelu_tanh"]  # gelu_tanh is gelu_pytorch_tanh in transformers

NO_TOKEN = -1  # fills the places of a ranking for which no token is left
NO_INPUT = -1  # marks a stored column that another rank multiplies
PAGE_TOKENS = 16


def pages_for(tokens: int) -> int:
    """Returns how many pages hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


def default_attention_scale(head_dim: int) -> float:
    """Returns 1 / sqrt(head_dim), with each step rounded to float32. Rounding it otherwise would change logits."""
    return float(np.float32(1) / np.sqrt(np.float32(head_dim)))


def shared_table(pages: Sequence[int]) -> PageTable:
    """Returns a page table that gives the same pages to every layer and KV head."""
    return np.array(pages, dtype=np.int32).reshape(1, 1, -1)


@dataclass(frozen=True)
class Traits:
    """The engine's defaults that depend on a back end's hardware."""

    default_max_num_batched_tokens: int
    # The KV cache is no larger than this by default, unless one request of max_model_len needs more.
    default_max_kv_bytes: int
    # Memory that is set aside for activations, and for blocks of weights while they are loaded.
    workspace_bytes: int
    # The latency model times attention with this many rows over this many pages, which is enough work to measure.
    num_probe_rows: int
    num_probe_pages: int
    # Whether the KV cache takes the 16-bit dtype of the weights by default. Otherwise it is float16.
    kv_follows_weights: bool = False
    # The (rows, segments) of forward passes to run at startup, because their first run compiles or records.
    warm_up_passes: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class LinearShape:
    """The size and storage of one weight matrix."""

    outputs: int
    inputs: int
    format: str  # one of WEIGHT_FORMATS in weight_formats.py, or of CODED_FORMATS in coded_formats.py
    # If set, the matrix is gated: its result is activation(first half of the outputs) * second half.
    activation: Activation | None = None
    # The input that each stored column multiplies, or NO_INPUT. Without this, column i multiplies input i. A coded
    # matrix needs it if GPTQ's act-order has shuffled its groups, or if a shard begins inside a block and keeps the
    # whole of that block.
    columns: NDArray[np.int32] | None = None
    # A gated matrix's second half, if that is stored differently. `format` and `columns` are then the first half's.
    up: LinearShape | None = None

    @property
    def stored_inputs(self) -> int:
        return self.inputs if self.columns is None else len(self.columns)


@dataclass(frozen=True)
class Routing:
    """How a mixture of experts weighs its experts: by a softmax over the router's logits, then top-k."""

    active: int  # the number of experts for each token
    renormalizes: bool  # whether the chosen experts' weights are scaled to sum to one


@dataclass(frozen=True)
class KvShape:
    """The shape of one KV cache group: layers that store KV alike and share page numbers."""

    num_layers: int
    num_kv_heads: int
    head_dim: int
    format: str  # float32, float16 or bfloat16


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding in the GPT-NeoX style, with any context scaling already in its frequencies."""

    frequencies: tuple[float, ...]  # radians per position, for each pair (i, i + head_dim / 2)
    scale: float = 1.0  # multiplies the cosines and sines, as YaRN's attention factor does


@dataclass(frozen=True)
class Retrieval:
    """Asks a forward pass for the `count` best of a segment's `blocks`, in each layer and KV head.

    Partial verification uses this to choose the blocks that later steps attend to. `Backend.chosen_blocks` gives the
    result.

    The scoring rows are the tree's rows and the `chain_rows` rows before them. Each of their queries scores each
    block. The scores are reduced over those rows, and then averaged over the query heads that share a KV head. A block
    then takes the best score of itself and the `lookahead` blocks before it, because a model that is copying a passage
    will need the blocks that follow. Ties go to the later block.

    With no `summary_pages`, a score is the attention weight that falls on the block. With them, it is the larger of
    the query's dot products with the element-wise maximum and the element-wise minimum of the block's keys.
    """

    blocks: range  # the candidates, which are whole blocks before the tree
    count: int
    chain_rows: int
    reduction: str = "mean"  # "mean", "max", or "last" for the last row before the tree alone
    summary_pages: Sequence[int] = ()  # pages of the KV cache that hold the maxima and minima, of 16 blocks each
    summarized: int = 0  # how many blocks have summaries already; the pass adds the rest
    lookahead: int = 0


@dataclass(frozen=True)
class Segment:
    """One request's rows in a batch. Prefill, decode and the verification of a draft tree all take this form.

    The request has `seq_len` slots in `pages`, and the rows write their KV to the last of them.

    The last len(parents) slots form a tree. A node's parent is an earlier node, or -1 for the slot before the tree.
    The tree may begin among slots that earlier passes wrote. A row before the tree attends causally. A row in the
    tree attends to every slot before the tree, to its ancestors and to itself.
    """

    token_ids: Sequence[int]
    positions: Sequence[int]  # for rope; a position differs from its slot in a tree, or when blocks are left out
    seq_len: int
    pages: PageTable
    parents: Sequence[int] = ()
    logit_rows: int = 1  # how many of the last rows need logits
    # Offloaded KV is staged in whichever layer's part of a page is free. For each entry of `pages`, which must then
    # have a table for each layer, this gives the layer whose part is meant. Without it, a layer reads its own part.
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
    """Everything that a forward pass reads of its batch. A CUDA graph replaces these with buffers that it refills."""

    token_ids: Indices
    logit_rows: Indices  # the rows of the batch that need logits
    plans: Sequence[AttentionPlan]  # one for each KV cache group

    @classmethod
    def of(cls, segments: Sequence[Segment], plans: Sequence[AttentionPlan]) -> Rows:
        """Lays the segments' rows one after another."""
        token_ids: list[int] = []
        logit_rows: list[int] = []
        for segment in segments:
            token_ids += segment.token_ids
            logit_rows += range(len(token_ids) - segment.logit_rows, len(token_ids))
        return cls(token_ids, logit_rows, plans)


class Outputs(NamedTuple):
    """The results of a forward pass, grouped by their number of rows so that a runner can strip its padding."""

    of_logit_rows: Sequence[Activations]  # such as the logits
    of_all_rows: Sequence[Activations] = ()  # such as auxiliary hidden states


# A model's forward function. It takes `Rows`, and then any inputs that were given to `ProgramRunner.run`.
Program: TypeAlias = Callable[..., Outputs]


@dataclass(frozen=True)
class SampleSpec:
    """How to sample a token from one row of logits, by Gumbel-max.

    A token's score is its logit + temperature * noise(noise_key, token id), and the best score wins. The logits are
    first edited by `bias`, `repetition_penalty`, `penalties` and `allowed`, in that order. They are then filtered by
    `min_p`, `top_k` and `top_p`, in that order.
    """

    row: int
    noise_key: int = 0  # from noise.noise_key
    temperature: float = 0.0
    top_k: int = 0  # zero keeps all tokens
    top_p: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)  # added to logits; minus infinity bans a token
    repeated: Sequence[int] = ()  # the distinct tokens that repetition_penalty applies to
    repetition_penalty: float = 1.0
    penalties: Mapping[int, float] = field(default_factory=dict)  # subtracted from logits
    allowed: bytes = b""  # a bit mask over the vocabulary, lowest bit first; empty allows all tokens


# The result of one SampleSpec: (token id, probability) pairs, best first. It is empty if no logit is finite.
Ranking: TypeAlias = list[tuple[int, float]]


class ProgramRunner:
    """Runs one model's forward passes. This one calls the program; the CUDA back end's replays it as a graph."""

    def run(self, program: Program, rows: Rows, inputs: Sequence[Activations] = (), variant: Hashable = ()) -> Outputs:
        """Returns program(rows, *inputs). Each input has a row for every row of the batch.

        `variant` names the program, as the key of its recordings. Programs of one variant must always run the same
        operations, and none of these may move data to or from the host.
        """
        return program(rows, *inputs)


class KvStore(Protocol):
    """The bytes that hold offloaded KV: a file when the model is on a CPU, and host memory when it is on a GPU."""

    size: int  # in bytes

    def grow(self, size: int) -> None:
        """Reserves at least `size` bytes in all. Raises FileError if there is not enough space."""

    def shrink(self, size: int) -> None:
        """Gives up the bytes beyond `size`."""

    def close(self) -> None:
        """Frees the whole store."""


class KvMover(Protocol):
    """Copies KV between a cache and its offload store. Each copy is ordered after the work that is already queued."""

    def fetch(self, offsets: Sequence[int], layers: Sequence[int], pages: Sequence[int]) -> Callable[[], None]:
        """Starts to copy from each byte offset of the store into the given layer's part of the given page.

        Returns a function that waits for the copies. Work that is queued after it is called sees the fetched KV.
        """

    def store(self, page: int, offset: int) -> None:
        """Copies a page to the store. Its layers' parts lie one after another from `offset` on."""

    def gather(self, layer: int, targets: Sequence[int], layers: NDArray[np.int32], pages: NDArray[np.int32]) -> None:
        """Fills `layer`'s part of the `targets` pages from elsewhere in the cache.

        Each KV head has its own sources: `layers` and `pages` are [kv_heads, len(targets)].
        """


class Backend(Protocol):
    """A device and its kernels. tests/backends/test_conformance.py holds every back end to the same results."""

    name: str  # for logs and reports
    traits: Traits
    device: torch.device  # where `to_tensor` puts its results

    def free_bytes(self, local_ranks: int) -> int:
        """Returns the memory that this process may take, if `local_ranks` ranks on its host are about to load."""

    def linear_bytes(self, shape: LinearShape) -> int:
        """Returns the memory that `new_linear` takes for this shape, with any scales and padding."""

    def page_bytes(self, shape: KvShape) -> int:
        """Returns the memory that one page takes: the keys and values of 16 tokens in all of the group's layers."""

    def new_linear(self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None = None) -> Linear:
        """Packs a matrix into the back end's layout, quantizing it if its format says so.

        `rows` are consecutive blocks of the [outputs, inputs] matrix, so that the source is never in memory whole.
        A matrix in a coded format comes as uint8 rows of that format. Q4_K and Q5_K may come as floats too. Either way
        the rows may run on to the end of the block of the format in which the stored columns end.
        """

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[torch.Tensor]]) -> Experts:
        """Packs one matrix for each expert. Each comes in blocks of rows, as for `new_linear`."""

    def new_norm(self, weight: torch.Tensor, epsilon: float) -> Norm:
        """Prepares an RMSNorm, which computes x / sqrt(mean(x^2) + epsilon) * weight."""

    def new_attention(
        self, *, scale: float, rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None
    ) -> Attention:
        """Prepares one layer's settings for `attend`.

        `scale` multiplies Q . K before the softmax, in a retrieval's scores too. A layer whose `rope` is None has no
        positional encoding. The norms apply to each head, before the rope.
        """

    def new_cache(self, shape: KvShape, pages: int) -> KvCache:
        """Allocates the pages of one KV cache group. Their contents are undefined until they are written."""

    def new_indices(self, values: NDArray[np.int32]) -> Indices:
        """Keeps constant indices on the device, so that a recorded forward pass can use them."""

    def new_runner(self) -> ProgramRunner:
        """Returns a runner for one model's forward passes."""

    def new_store(self, place: str) -> KvStore:
        """Opens the store that the option kv_offload names. Raises OptionError if it does not suit this back end."""

    def new_mover(self, cache: KvCache, store: KvStore) -> KvMover:
        """Connects a cache to a store that came from `new_store`."""

    def plan(
        self, cache: KvCache, segments: Sequence[Segment], *, num_heads: int, sliding_window: int | None = None
    ) -> AttentionPlan:
        """Builds the attention metadata that all layers of one KV cache group share in a forward pass.

        With a `sliding_window` of W, a row attends only to the last W of the tokens that it would otherwise attend
        to, counting itself. In a tree the window therefore goes by depth, not by slot. A page that lies wholly behind
        the windows of all a segment's rows is never read, so its entry in the page table may be any page of the
        cache. A window cannot be combined with a segment's `retrieval` or `source_layers`.
        """

    def embed(self, table: Linear, token_ids: Indices) -> Activations:
        """Looks up rows of a [vocab_size, hidden_size] matrix. A tied LM head passes the same matrix to `linear`."""

    def embed_part(self, table: Linear, token_ids: Indices, token_range: range) -> Activations:
        """Looks up rows of a rank's part of the embedding, which holds `token_range`. Other tokens give zeros."""

    def take_rows(self, x: Activations, rows: Indices) -> Activations:
        """Returns x[rows]."""

    def stack_rows(self, parts: Sequence[Activations]) -> Activations:
        """Concatenates matrices of one width, one below another."""

    def join_columns(self, parts: Sequence[Activations]) -> Activations:
        """Concatenates matrices with the same number of rows, side by side."""

    def scatter_columns(self, x: Activations, columns: Indices, width: int) -> Activations:
        """Returns a matrix of `width` columns with x's column i at columns[i], and minus infinity everywhere else.

        This maps logits over a drafter's reduced vocabulary onto the target's.
        """

    def normalize(self, x: Activations, norm: Norm | None) -> Activations:
        """Returns rms_norm(x), or x itself if `norm` is None."""

    def linear(
        self, x: Activations, weight: Linear, norm: Norm | None = None, residual: Activations | None = None
    ) -> Activations:
        """Returns residual + (rms_norm(x) @ weight.T + bias), leaving out the parts that are None.

        A gated matrix applies its activation before the residual is added, and its result is half as wide.
        """

    def mix_experts(
        self,
        x: Activations,
        router_logits: Activations,
        routing: Routing,
        gate_up: Experts,
        down: Experts,
        residual: Activations | None = None,
    ) -> Activations:
        """Returns residual + the weighted sum of down(gate_up(x)) over each row's experts. `gate_up` is gated."""

    def attend(self, qkv: Activations, plan: AttentionPlan, layer: int, attention: Attention) -> Activations:
        """Norms and rotates Q and K, writes K and V into the rows' slots, and returns each row's attention output.

        A row of `qkv` holds every query head, then every key head, then every value head. A row of the result is
        num_heads * head_dim wide. `layer` counts within the plan's KV cache group, not within the model.
        """

    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int) -> NDArray[np.int32]:
        """Returns the blocks that a segment's retrieval chose in a layer, once that layer has attended.

        The result is [kv_heads, count], flattened. Each KV head's blocks are in ascending order.
        """

    def copy_slots(self, cache: KvCache, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies KV from each source slot to its target, in order and in every layer. A slot is page * 16 + offset.

        This moves the accepted path of a draft tree into consecutive slots.
        """

    def sample(
        self,
        logits: Activations,
        vocab_size: int,
        sample_specs: Sequence[SampleSpec],
        count: int = 1,
        spread: float = 0.0,
    ) -> list[Ranking]:
        """Ranks the first `vocab_size` tokens by their noisy scores, once for each spec.

        With a `spread` of zero, a ranking holds only the winner, which is an exact sample.

        A drafter gives a positive `spread`, to learn which other tokens the target might sample. A ranking then holds
        up to `count` tokens, with their probabilities under softmax(score / spread). Tokens that are more than ten
        spreads behind the winner are left out.
        """

    def from_host(self, values: NDArray[np.float32]) -> Activations:
        """Copies a [rows, width] array to the device."""

    def to_host(self, x: Activations) -> NDArray[np.float32]:
        """Waits for x and returns it as an array, which may be x's own memory."""

    def to_tensor(self, x: Activations) -> torch.Tensor:
        """Returns x as a tensor on `device`, for torch.distributed. It may be x's own memory."""

    def from_tensor(self, values: torch.Tensor) -> Activations:
        """Turns a tensor on `device` back into activations."""

    def synchronize(self) -> None:
        """Waits for all queued work."""
