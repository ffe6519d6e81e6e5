"""What EAGLE-3, DFlash and MTP share. A *draft head* drafts from its target's auxiliary hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import DraftProgram, Grower
from paceline.backends.handles import SHORTLIST_TILE, Activations, Linear, Norm
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.program import Outputs, Rows
from paceline.backends.segments import PAGE_TOKENS, Ints, SegmentBatch, ints
from paceline.errors import ModelError
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.groups import KvCacheLayout, PagedKvCache, SlotCopies
from paceline.models.context import ForwardContext
from paceline.models.decoder import Decoder
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import Projection, WeightFormats, WeightInventory, WeightLoader, WeightProvider
from paceline.sharding import TensorParallelGroup

NESTED_LAYER = "transformer_layer_config"  # `speculators` keeps under this key what the authors have at the top
# The keys of a head's config that describe its decoder layers.
LAYER_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
LAYER_KEYS += ["hidden_act", "rms_norm_eps", "max_position_embeddings", "partial_rotary_factor", "dtype"]
LAYER_KEYS += ["torch_dtype", "rope_theta", "rope_scaling", "rope_parameters"]
_UNUSED_TENSORS = ("d2t", "t2d", "verifier_norm.weight", "verifier_lm_head.weight")
_MIN_SHORTLISTED_VOCAB = 100_000
_SHORTLIST_SHARE = 0.25

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class HeadConfig(ABC):
    decoder: ModelSpec  # its `max_model_len` is how many tokens the head attends to
    aux_layers: tuple[int, ...]  # the target's layers whose input hidden states the head reads
    target_hidden_size: int
    draft_vocab_size: int
    # A head that lacks one of these two matrices uses the target's.
    has_embedding: bool
    has_lm_head: bool

    @abstractmethod
    def weights(self, provider: WeightProvider) -> "HeadWeights": ...

    @property
    def aux_width(self) -> int:
        """The width of the target's auxiliary hidden states, side by side."""
        return len(self.aux_layers) * self.target_hidden_size

    @property
    def shapes(self) -> dict[str, list[int]]:
        """The name and shape of every floating-point tensor."""
        return self.inventory(WeightFormats(self.decoder.dtype)).tensor_shapes()

    def inventory(self, formats: WeightFormats) -> WeightInventory:
        inventory = WeightInventory(formats)
        self.weights(inventory)
        return inventory

    def check(self, name: str, kind: str, config_json: Mapping[str, Any], shapes: Shapes, target: ModelSpec) -> None:
        """Refuses a head that does not fit the target, or whose tensors are not those of its config."""
        if reason := self._mismatch(config_json, target):
            raise ModelError(f"the head {name} does not fit this model: {reason}; give a head that was trained for it")
        needed = self.shapes
        if self.draft_vocab_size != self.decoder.vocab_size:
            needed["d2t"] = [self.draft_vocab_size]
        for tensor, shape in needed.items():
            if list(shapes.get(tensor, ())) != shape:
                problem = f"has {tensor} in the shape {list(shapes[tensor])}" if tensor in shapes else f"lacks {tensor}"
                raise ModelError(f"the head {name} {problem}, where its config and this model need {shape}")
        for tensor in sorted(shapes.keys() - {*needed, *_UNUSED_TENSORS}):
            if not tensor.endswith("inv_freq"):
                raise ModelError(f"the head {name} has {tensor}, which is no part of {kind}")

    def _mismatch(self, config_json: Mapping[str, Any], target: ModelSpec) -> str | None:
        decoder = self.decoder
        if (width := config_json.get("target_hidden_size") or decoder.hidden_size) != target.hidden_size:
            return f"it reads hidden states of width {width!r}, and the model's are {target.hidden_size}"
        if decoder.vocab_size != target.vocab_size:
            return f"it is for a vocabulary of {decoder.vocab_size:,}, and the model's has {target.vocab_size:,}"
        if max(self.aux_layers) > len(target.layers):
            return f"it reads layer {max(self.aux_layers)}, and the model has {len(target.layers)}"
        if decoder.hidden_size != target.hidden_size and not (self.has_embedding and self.has_lm_head):
            return f"it borrows the model's embedding or LM head, whose width is not its own {decoder.hidden_size}"
        return None


class HeadWeights:
    """The weights that every head has. One that its config does not have is None."""

    def __init__(
        self, config: HeadConfig, weights: WeightProvider, prefix: str = "", fc_inputs: int | None = None
    ) -> None:
        hidden_size = config.decoder.hidden_size

        def linear(name: str, num_outputs: int, num_inputs: int = hidden_size) -> Linear:
            projection = Projection.whole(prefix + name, num_outputs, num_inputs)
            return weights.linear(
                replace(projection, is_embedding=name == "embed_tokens", is_lm_head=name == "lm_head")
            )

        self.fc = linear("fc", hidden_size, fc_inputs or config.aux_width)
        self.embedding = linear("embed_tokens", config.decoder.vocab_size) if config.has_embedding else None
        self.lm_head = linear("lm_head", config.draft_vocab_size) if config.has_lm_head else None
        self.final_norm = config.decoder.norm(weights, prefix + "norm")


class DraftHead(ABC):
    """A head with its own KV cache. Under tensor parallelism it runs whole on rank 0.

    The KV of a text's row depends only on that row's inputs, and never on attention to earlier rows.
    """

    def __init__(
        self,
        config: HeadConfig,
        loader: WeightLoader,
        *,
        name: str,
        token_ids: NDArray[np.int32],
        target: Decoder,
        kv_layout: KvCacheLayout,
        allocator: PageAllocator,
    ) -> None:
        """`token_ids` has the target's token for each of the head's logits."""
        self.name = name
        self.config = config
        self.backend = loader.backend
        self.allocator = allocator
        self.kv_cache = PagedKvCache(self.backend, kv_layout, allocator.sizes)
        self.weight_bytes = config.inventory(loader.formats).num_bytes(self.backend)
        self.slot_share = self.kv_cache.page_bytes / PAGE_TOKENS / self.weight_bytes  # see LatencyModel
        self._token_ids = self.backend.new_indices(token_ids)
        self._program_runner = self.backend.new_runner()
        self._weights = config.weights(loader)
        self._embedding = target.whole_embedding() if self._weights.embedding is None else self._weights.embedding
        self._lm_head = target.whole_lm_head() if self._weights.lm_head is None else self._weights.lm_head
        self._target = target
        # The target's LM head is often most of a draft pass. Nearly all of a text comes from a small part of it.
        self.shortlist = None
        if not config.has_lm_head and config.draft_vocab_size >= _MIN_SHORTLISTED_VOCAB:
            self.shortlist = self.backend.new_shortlist(self._lm_head)
        self.focus(np.zeros(-(-config.decoder.vocab_size // SHORTLIST_TILE), np.int64))

    def focus(self, tile_counts: Ints) -> None:
        """Fills any shortlist. `tile_counts` says how many of the texts' tokens lie in each SHORTLIST_TILE.

        A vocabulary begins with its commonest tokens, so the first tiles are always kept. The texts choose the rest.
        """
        if self.shortlist:
            size = round(_SHORTLIST_SHARE * len(tile_counts))
            others = size // 2 + (-tile_counts[size // 2 :]).argsort(kind="stable")
            self.shortlist.keep(np.concatenate([np.arange(size // 2), others])[:size])

    @abstractmethod
    def fuse(self, aux_hidden_states: Sequence[Activations]) -> Activations:
        """Combines the hidden states from the target's auxiliary layers into the head's input."""

    @abstractmethod
    def prefill(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        """Writes the KV of rows of the text, whose inputs come from `fuse`."""

    @abstractmethod
    def expand(self, segments: SegmentBatch, hidden_states: Activations | None) -> Sequence[Activations]:
        """Runs a drafting pass. Its first result is the logit rows' logits over the target's tokens."""

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.kv_cache.copy_slots(SlotCopies(ints(sources)[None], ints(targets)[None]))

    def warm_up(self, max_requests: int) -> None:
        """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
        for num_rows, *shape in self.backend.warm_up_passes(self.kv_cache.attention_groups, range(max_requests + 1)):
            self.fuse([self._zeros(num_rows, self.config.target_hidden_size)] * len(self.config.aux_layers))
            hidden_states = self._zeros(num_rows, self.config.decoder.hidden_size)
            with self.allocator.borrowed(1) as page:
                self._warm_up_pass(SegmentBatch.of_one_page(page[0], num_rows, *shape), hidden_states)

    def time_pass(self, num_rows: int) -> float:
        """Measures the seconds that logits for `num_rows` rows take."""
        hidden_states = self._zeros(num_rows, self.config.decoder.hidden_size)
        with self.allocator.borrowed(1) as page:
            segments = SegmentBatch.of_one_page(page[0], num_rows, 1)
            started = self.backend.mark_time()
            self.expand(segments, hidden_states)
            return self.backend.seconds_between(started, self.backend.mark_time())

    def _warm_up_pass(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        self.expand(segments, hidden_states)

    def _zeros(self, num_rows: int, width: int) -> Activations:
        return self.backend.from_host(np.zeros((num_rows, width), np.float32))

    def _context(self, ops: ModelOps, rows: Rows) -> ForwardContext:
        return ForwardContext(
            backend=ops, tp_group=TensorParallelGroup(), kv_layout=self.kv_cache.layout, rows=rows, attend=ops.attend
        )

    def _logits(self, ops: ModelOps, hidden_states: Activations, norm: Norm | None = None) -> Activations:
        logits, vocab_size = (
            ops.linear(hidden_states, self.shortlist or self._lm_head, norm),
            self.config.decoder.vocab_size,
        )
        if self.config.draft_vocab_size == vocab_size:
            return logits
        return ops.scatter_columns(logits, self._token_ids, vocab_size)


class AutoregressiveHead(DraftHead):
    """A head that drafts a level at a time. A node's inputs are its token and its parent's hidden states."""

    def prefill(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        self.expand(segments, hidden_states)

    def expand(self, segments: SegmentBatch, hidden_states: Activations | None) -> Sequence[Activations]:
        """Writes KV. For the logit rows, returns logits over the target's tokens, and the next hidden states."""
        assert hidden_states is not None
        program = partial(self._compute, self.backend)
        return self._program_runner.run(program, self.kv_cache.plan(segments), [hidden_states]).of_logit_rows

    def new_grower(self) -> Grower | None:
        groups, hidden_size = self.kv_cache.attention_groups, self.config.decoder.hidden_size
        return self.backend.new_grower(DraftProgram(lambda ops: partial(self._compute, ops), groups, hidden_size))

    @abstractmethod
    def _compute(self, ops: ModelOps, rows: Rows, hidden_states: Activations) -> Outputs: ...


def is_draft_head(config_json: Mapping[str, Any]) -> bool:
    """Tells a draft head from a model. The authors' configs may name Llama, so a draft vocabulary is a sign too."""
    is_marked = bool({"speculators_model_type", "draft_vocab_size", "dflash_config"} & config_json.keys())
    return is_marked or any(kind in str(config_json.get("architectures")).lower() for kind in ("eagle3", "dflash"))


def layer_settings(name: str, config_json: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    """Returns those of the keys that the config gives for the head's decoder layers."""
    section = config_json.get(NESTED_LAYER, config_json)
    if not isinstance(section, Mapping):
        raise ModelError(f"{NESTED_LAYER} of {name} is not a JSON object; correct config.json")
    return {key: section[key] for key in keys if section.get(key) is not None}


def layer_numbers(name: str, key: str, numbers: object, shift: int) -> tuple[int, ...]:
    """Reads a list of the target's layers. A `shift` of 1 turns the numbers of outputs into those of inputs."""
    if not (isinstance(numbers, list) and numbers and all(type(one) is int and one >= -shift for one in numbers)):
        raise ModelError(f"{key} of {name} is not a list of layers' numbers; correct config.json")
    return tuple(number + shift for number in numbers)


def num_rows(shapes: Shapes, tensor: str) -> int:
    """Zero if there is no such tensor."""
    return next(iter(shapes.get(tensor, ())), 0)
