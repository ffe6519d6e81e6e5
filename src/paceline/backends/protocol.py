"""The operations that a model is built from, which every compute back end implements.

A back end owns the layout of weights, activations and the KV cache. A model holds them only as opaque handles.

One forward pass goes like this. The batch is a `SegmentBatch`, whose rows (tokens) lie one after another with no
padding. `Backend.plan` turns the segments into attention metadata, once for each KV cache group. The model then
calls `embed`, `linear`, `attend` and so on for each layer, and `verify` picks tokens from the logits.

Operations may be queued, as on a CUDA stream. Only those that return values to the host wait for the queue.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import AttentionGroup, DraftProgram, Grower
from paceline.backends.outcome import Outcome
from paceline.backends.sampling import Logprobs, Rankings, SampleBatch, Verified
from paceline.backends.segments import Ints, SegmentBatch, TreeSlots

if TYPE_CHECKING:
    import torch

# These handles are opaque: only the back end that made one can look inside it.
Activations: TypeAlias = Any  # a [rows, width] matrix, with one row for each token
Linear: TypeAlias = Any  # a weight matrix and its optional bias
Experts: TypeAlias = Any  # one weight matrix for each expert, all of one shape
Norm: TypeAlias = Any  # the weight and epsilon of an RMSNorm
Attention: TypeAlias = Any  # one layer's softmax scale, rope, and norms of Q and K
DeltaNet: TypeAlias = Any  # one recurrent layer's convolution and decays
States: TypeAlias = Any  # saved states, each of which covers all recurrent layers
KvCache: TypeAlias = Any  # the pages of one KV cache group
AttentionPlan: TypeAlias = Any  # the attention metadata of one KV cache group in one forward pass
Indices: TypeAlias = Any  # a sequence of integers, or a back end's copy of one
TimeMark: TypeAlias = Any  # a point in the queue of operations

Activation = Literal["silu", "gelu_tanh", "sigmoid"]  # gelu_tanh is gelu_pytorch_tanh in transformers

SHORTLIST_TILE = 256  # a shortlist holds tokens in aligned runs of this many
NO_INPUT = -1  # marks a stored column that another rank multiplies


def default_attention_scale(head_dim: int) -> float:
    """Returns 1 / sqrt(head_dim), with each step rounded to float32. Rounding it otherwise would change logits."""
    return float(np.float32(1) / np.sqrt(np.float32(head_dim)))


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
    default_max_num_seqs: int = 64
    # A prompt gets this many rows in a step that others wait for, unless max_num_batched_tokens is given.
    shared_prefill_rows: int | None = None
    has_fp8: bool = False  # whether matrices may have the format fp8
    keeps_fp8: bool = False  # whether it takes FP8_FORMATS; otherwise an FP8 checkpoint is converted to int8
    # Whether the KV cache takes the 16-bit dtype of the weights by default. Otherwise it is float16.
    kv_follows_weights: bool = False
    # Whether queued work runs while the host does other things. The engine then emits tokens during the next pass.
    is_asynchronous: bool = False
    max_draft_tokens: int = 16  # that the adaptive policy verifies for one request
    probe_rows: Sequence[int] = (1, 4, 8, 16)  # the passes that the latency model is fitted to at startup
    # Entry n is the rows that a pass of n rows computes. Beyond its end there is no padding.
    padded_rows: Sequence[int] = ()


@dataclass(frozen=True)
class LinearShape:
    """The size and storage of one weight matrix."""

    outputs: int
    inputs: int
    format: str  # one of WEIGHT_FORMATS or CODED_FORMATS, or one that `Traits` allows
    # If set, the matrix is gated: its result is activation(first half of the outputs) * second half.
    activation: Activation | None = None
    # The input that each stored column multiplies, or NO_INPUT. Without this, column i multiplies input i. A coded
    # matrix needs it if GPTQ's act-order has shuffled its groups, or if a shard begins inside a block and keeps the
    # whole of that block.
    columns: NDArray[np.int32] | None = None
    # A gated matrix's second half, if that is stored differently. `format` and `columns` are then the first half's.
    up: LinearShape | None = None
    is_embedding: bool = False  # whether `embed` reads it
    is_lm_head: bool = False  # whether its results are logits

    @property
    def is_multiplied(self) -> bool:
        return self.is_lm_head or not self.is_embedding

    @property
    def stored_inputs(self) -> int:
        return self.inputs if self.columns is None else len(self.columns)


class LinearSource(NamedTuple):
    """The arguments of `Backend.new_linear`."""

    shape: LinearShape
    rows: Iterable[torch.Tensor]
    bias: torch.Tensor | None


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
    format: str  # see kv_formats.py
    holds_inputs: bool = False  # Recurrent layers keep no keys and values, but one row of `head_dim` inputs a token.


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    """The sizes of a gated delta-net layer. Consecutive value heads share a key head."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def num_channels(self) -> int:
        """The queries, keys and values, which go through the convolution."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim

    @property
    def input_width(self) -> int:
        return self.num_channels + 2 * self.num_value_heads


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding in the GPT-NeoX style, with any context scaling already in its frequencies."""

    # Radians per position, for each pair (i, i + len(frequencies)). The rest of a head is not rotated.
    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines, as YaRN's attention factor does
    # As in Llama 4, a query is multiplied by 1 + query_growth * ln(1 + position // query_interval).
    query_growth: float = 0.0
    query_interval: int = 1


class Rows(NamedTuple):
    """Everything that a forward pass reads of its batch. A CUDA graph replaces these with buffers that it refills."""

    token_ids: Indices
    logit_rows: Indices  # the rows of the batch that need logits
    plans: Sequence[AttentionPlan]  # one for each KV cache group
    # The same for the logit rows alone. They are given where it pays to run only those through layers that write no KV.
    logit_plans: Sequence[AttentionPlan] | None = None


class Outputs(NamedTuple):
    """The results of a forward pass, grouped by their number of rows so that a runner can strip its padding."""

    of_logit_rows: Sequence[Activations]  # such as the logits
    of_all_rows: Sequence[Activations] = ()  # such as auxiliary hidden states


# A model's forward function. It takes `Rows`, and then any inputs that were given to `ProgramRunner.run`.
Program: TypeAlias = Callable[..., Outputs]


class ProgramRunner:
    """Runs one model's forward passes. This one calls the program; the CUDA back end's replays it as a graph."""

    def run(self, program: Program, rows: Rows, inputs: Sequence[Activations] = (), variant: Hashable = ()) -> Outputs:
        """Returns program(rows, *inputs). Each input has a row for every row of the batch.

        `variant` names the program, as the key of its recordings. Programs of one variant must always run the same
        operations, and none of these may move data to or from the host.
        """
        return program(rows, *inputs)


class Shortlist(Protocol):
    """Stands in for an LM head in `Backend.linear`, but computes only some logits. The rest are minus infinity."""

    def keep(self, tiles: Ints) -> None:
        """Chooses the runs of SHORTLIST_TILE tokens that later products compute."""


class KvStore(Protocol):
    """The bytes that hold offloaded KV: a file when the model is on a CPU, and host memory when it is on a GPU."""

    size: int  # in bytes

    def grow(self, size: int) -> None:
        """Reserves at least `size` bytes in all. Raises FileError if there is not enough space."""

    def shrink(self, size: int) -> None:
        """Gives up the bytes beyond `size`."""

    def close(self) -> None:
        """Frees the whole store."""

    def read(self, offset: int, target: memoryview) -> None:
        """Sees every copy into the store that a `KvMover` has begun."""

    def write(self, offset: int, source: memoryview) -> None: ...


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

    def linears_bytes(self, shapes: Sequence[LinearShape], num_experts: int = 0) -> int:
        """Does the same for `new_linears`, or with `num_experts` for `new_experts`."""
        return sum(map(self.linear_bytes, shapes)) * max(num_experts, 1)

    def page_bytes(self, shape: KvShape) -> int:
        """Returns the memory that one page takes: the keys and values of 16 tokens in all of the group's layers."""

    def state_bytes(self, shape: DeltaNetShape, num_layers: int) -> int:
        """Returns the memory that one saved state takes."""
        return 4 * num_layers * shape.num_value_heads * shape.key_dim * shape.value_dim

    def prepare_linears(self, projections: Iterable[tuple[Sequence[LinearShape], int]]) -> None:
        """Compiles and checks the kernels of a model that is about to load. Each item is as for `linears_bytes`."""
        return

    def new_linear(self, shape: LinearShape, rows: Iterable[torch.Tensor], bias: torch.Tensor | None = None) -> Linear:
        """Packs a matrix into the back end's layout, quantizing it if its format says so.

        `rows` are consecutive blocks of the [outputs, inputs] matrix, so that the source is never in memory whole.
        A matrix in a coded format comes as uint8 rows of that format. Q4_K and Q5_K may come as floats too. Either way
        the rows may run on to the end of the block of the format in which the stored columns end.
        """

    def new_linears(self, sources: Sequence[LinearSource]) -> list[Linear]:
        """Packs matrices that read the same input. The outputs of the results, joined, are those of the matrices."""
        return [self.new_linear(*source) for source in sources]

    def new_experts(self, shape: LinearShape, matrices: Sequence[Iterable[torch.Tensor]]) -> Experts:
        """Packs one matrix for each expert. Each comes in blocks of rows, as for `new_linear`."""

    def new_shortlist(self, lm_head: Linear) -> Shortlist | None:
        """Returns None if the back end cannot leave out any of a matrix's outputs."""
        return None

    def new_norm(self, weight: torch.Tensor, epsilon: float) -> Norm:
        """Prepares an RMSNorm, which computes x / sqrt(mean(x^2) + epsilon) * weight."""

    def new_attention(
        self,
        *,
        scale: float,
        rope: Rope | None,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None = None,
        is_causal: bool = True,
    ) -> Attention:
        """Prepares one layer's settings for `attend`.

        `scale` multiplies Q . K before the softmax, in a retrieval's scores too. A layer whose `rope` is None has no
        positional encoding. The norms apply to each head, before any rope.

        Without `is_causal`, a row also attends to the later slots of its segment, up to any tree.
        """

    def new_delta_net(
        self, shape: DeltaNetShape, conv: torch.Tensor, decay_rates: torch.Tensor, decay_biases: torch.Tensor
    ) -> DeltaNet:
        """Prepares one layer for `delta_rule`. `conv` is [channels, conv_width], with the latest weight last."""

    def new_states(self, shape: DeltaNetShape, num_layers: int, count: int) -> States:
        """Allocates `count` states in float32. Their contents are undefined until they are saved."""

    def new_cache(self, shape: KvShape, pages: int) -> KvCache:
        """Allocates the pages of one KV cache group. Their contents are undefined until they are written."""

    def new_indices(self, values: NDArray[np.int32]) -> Indices:
        """Keeps constant indices on the device, so that a recorded forward pass can use them."""

    def new_runner(self) -> ProgramRunner:
        """Returns a runner for one model's forward passes."""

    def new_grower(self, model: DraftProgram) -> Grower | None:
        """Returns None if the back end cannot run this model without Python. The caller then runs each level."""

    def warm_up_passes(self, groups: Sequence[AttentionGroup]) -> list[tuple[int, int]]:
        """Returns the rows and segments of the passes to run at startup, since their first run compiles or records."""
        return []

    def warm_up_kernels(self) -> None:
        """Compiles the kernels that decoding needs, and that no pass of the warm-up reaches."""
        return

    def workspace_bytes(self, worst_pass: Callable[[], None]) -> int:
        """Returns the memory to set aside for activations. A back end may run `worst_pass` to find out."""
        return self.traits.workspace_bytes

    def drop_recordings(self) -> None:
        """Destroys every recorded pass, after which the back end's runners must not be used."""
        return

    @property
    def compiled_files(self) -> list[Path]:
        """The code that the back end runs besides Python's."""
        return []

    def cache_memory(self, cache: KvCache) -> torch.Tensor:
        """Returns a view of the cache as [layers, pages, kv_heads, bytes]. Use it only after `synchronize`."""

    def state_memory(self, states: States) -> torch.Tensor:
        """Does the same for recurrent states, as [states, bytes]."""

    def new_store(self, place: str) -> KvStore:
        """Opens the store that the option kv_offload names. Raises OptionError if it does not suit this back end."""

    def new_mover(self, cache: KvCache, store: KvStore) -> KvMover:
        """Connects a cache to a store that came from `new_store`."""

    def plan(
        self, cache: KvCache, segments: SegmentBatch, *, num_heads: int, sliding_window: int | None = None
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

    def take_columns(self, x: Activations, columns: range) -> Activations:
        """Returns x[:, columns]."""

    def normalize(self, x: Activations, norm: Norm | None, residual: Activations | None = None) -> Activations:
        """Returns residual + rms_norm(x), or x itself if `norm` is None.

        A norm that is narrower than x applies to each run of that many columns, such as a head.
        """

    def scale(self, x: Activations, factor: float, residual: Activations | None = None) -> Activations:
        """Returns residual + factor * x."""

    def gate(
        self, gates: Activations, x: Activations, activation: Activation, residual: Activations | None = None
    ) -> Activations:
        """Returns residual + activation(gates) * x. `gates` is as wide as x, or has one column."""

    def soft_cap(self, x: Activations, cap: float) -> Activations:
        """Returns cap * tanh(x / cap)."""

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
        expert_scales: Activations | None = None,
    ) -> Activations:
        """Returns residual + the weighted sum of down(gate_up(x)) over each row's experts.

        `gate_up` is gated. `expert_scales` is one row, with a further factor for each expert's weight.
        """

    def attend(self, qkv: Activations, plan: AttentionPlan, layer: int, attention: Attention) -> Activations:
        """Norms and rotates Q and K, writes K and V into the rows' slots, and returns each row's attention output.

        A row of `qkv` holds every query head, then every key head, then every value head. A row of the result is
        num_heads * head_dim wide. `layer` counts within the plan's KV cache group, not within the model.

        If `qkv` has only the query heads, the rows attend to the KV that is in their slots already, and take no part
        in a retrieval.
        """

    def write_kv(self, kv: Activations, plan: AttentionPlan, layer: int, attention: Attention) -> None:
        """Does the writing of `attend` alone. A row of `kv` holds every key head, and then every value head."""

    def delta_rule(self, x: Activations, plan: AttentionPlan, layer: int, net: DeltaNet, states: States) -> Activations:
        """Writes the rows into their slots of a cache that `holds_inputs`, and returns each value head's output.

        A row of x has the queries, the keys and the values, and then b and a for each value head. The first three go
        through the causal convolution and SiLU, and each query and key is scaled to a length of 1. A head's state S
        then takes each token in turn:

            S *= exp(-decay_rate * softplus(a + decay_bias))
            S += outer(key, sigmoid(b) * (value - key @ S))
            output = query @ S / sqrt(key_dim)

        A row in a tree follows its ancestors. `PageTable.recurrence` says where each segment resumes.
        """

    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int) -> NDArray[np.int32]:
        """Returns the blocks that a segment's retrieval chose in a layer, once that layer has attended.

        The result is [kv_heads, count], flattened. Each KV head's blocks are in ascending order.
        """

    def copy_slots(self, cache: KvCache, sources: Ints, targets: Ints) -> None:
        """Copies KV from each source slot to its target, in every layer. A slot is page * 16 + offset.

        Both arrays are [requests, copies]. One request's copies are made in order, and a slot that is its own target
        is skipped. No two requests may touch the same slot.
        """

    def sample(self, logits: Activations, vocab_size: int, batch: SampleBatch, count: int, spread: float) -> Rankings:
        """Ranks the first `vocab_size` tokens by their noisy scores, for each row of the batch.

        With a `spread` of zero, a ranking holds only the winner, which is an exact sample.

        A drafter gives a positive `spread`, to learn which other tokens the target might sample. A ranking then holds
        up to `count` tokens, with their probabilities under softmax(score / spread). Tokens that are more than ten
        spreads behind the winner are left out.
        """

    def verify(
        self,
        logits: Activations,
        vocab_size: int,
        batch: SampleBatch,
        caches: Sequence[KvCache],
        slots: TreeSlots,
        window_caches: Sequence[KvCache] = (),
    ) -> Callable[[], Verified]:
        """Walks down each request's tree for as long as it holds the tokens that are sampled.

        The KV of the accepted nodes is moved to the first slots of the tree, which in `window_caches` are those of
        `slots.windowed()`. A request has either no row in the batch, or one for ROOT and then one for each node. The
        rows are in the order of the requests.

        Returns a function that waits for the result.
        """

    def start_sample(
        self, logits: Activations, vocab_size: int, batch: SampleBatch, count: int, spread: float
    ) -> Callable[[], Rankings]:
        """Queues `sample`, and returns a function that waits for it."""
        rankings = self.sample(logits, vocab_size, batch, count, spread)
        return lambda: rankings

    def take_outcome_rows(self, x: Activations, outcome: Outcome) -> Activations:
        """Takes, for each token of an outcome, the row of the target's pass that it was sampled from.

        Each request's rows are padded to its `max_tokens`.
        """
        raise TypeError("only an asynchronous back end takes an outcome")

    def logprobs(self, logits: Activations, rows: Ints, tokens: Ints, num_top: int) -> Logprobs:
        """Scores one token in each of these rows of raw logits, and the row's `num_top` most likely tokens."""

    def mark_time(self) -> TimeMark:
        """Notes the time at which the work that is queued so far is done."""

    def seconds_between(self, start: TimeMark, end: TimeMark) -> float:
        """Returns the time between two marks, once the queue has reached the second."""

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
