"""What all kinds of head share. A *draft head* drafts from its target's auxiliary hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import DraftProgram, Grower
from paceline.backends.handles import Activations, Linear, Shortlist
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.program import Outputs, Rows
from paceline.backends.segments import PAGE_TOKENS, SegmentBatch
from paceline.errors import ModelError
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.groups import KvCacheLayout, PagedKvCache
from paceline.models.context import ForwardContext
from paceline.models.decoder import Decoder
from paceline.models.shortlist import TileCounts, best_tiles, new_shortlist
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import Projection, WeightFormats, WeightInventory, WeightLoader, WeightProvider
from paceline.sharding import TensorParallelGroup

NESTED_LAYER = "transformer_layer_config"  # `speculators` keeps under this key what the authors have at the top
# The keys of a head's config that describe its decoder layers.
LAYER_KEYS = ["vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
LAYER_KEYS += ["hidden_act", "rms_norm_eps", "max_position_embeddings", "partial_rotary_factor", "dtype"]
LAYER_KEYS += ["torch_dtype", "rope_theta", "rope_scaling", "rope_parameters"]
GEMMA4_KEYS = [key for key in LAYER_KEYS if key not in ("hidden_act", "partial_rotary_factor")]
GEMMA4_KEYS += ["num_hidden_layers", "layer_types", "sliding_window", "hidden_activation", "attention_bias", "head_dim"]
GEMMA4_KEYS += ["attention_k_eq_v", "global_head_dim", "num_global_key_value_heads", "per_layer_config"]
# The policy's own confidences take the place of DSpark's confidence head, and a shortlist that of the centroids by
# which Gemma 4's small assistants skip most of their LM head.
_UNUSED_TENSORS = ("d2t", "t2d", "verifier_norm.", "verifier_lm_head.", "confidence_head.", "masked_embedding.")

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
    @abstractmethod
    def kind(self) -> str:
        """As users know it."""

    @property
    def input_size(self) -> int:
        """The width of the embedding, and of the hidden states that a row of a drafting pass takes."""
        return self.decoder.hidden_size

    def kv_layout(self, kv_format: str) -> KvCacheLayout:
        return self.decoder.kv_layout(kv_format, frees_windows=False)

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
        self.check_fits(name, config_json, target)
        needed = self.shapes
        if self.draft_vocab_size != self.decoder.vocab_size:
            needed["d2t"] = [self.draft_vocab_size]
        for tensor, shape in needed.items():
            if list(shapes.get(tensor, ())) != shape:
                problem = f"has {tensor} in the shape {list(shapes[tensor])}" if tensor in shapes else f"lacks {tensor}"
                raise ModelError(f"the head {name} {problem}, where its config and this model need {shape}")
        for tensor in sorted(shapes.keys() - needed.keys()):
            if not (tensor.startswith(_UNUSED_TENSORS) or tensor.endswith("inv_freq")):
                raise ModelError(f"the head {name} has {tensor}, which is no part of {kind}")

    def check_fits(self, name: str, config_json: Mapping[str, Any], target: ModelSpec) -> None:
        if reason := self._mismatch(config_json, target):
            raise ModelError(f"the head {name} does not fit this model: {reason}; give a head that was trained for it")

    def _mismatch(self, config_json: Mapping[str, Any], target: ModelSpec) -> str | None:
        decoder, num_layers = self.decoder, len(target.layers)
        if (stated := config_json.get("num_target_layers") or num_layers) != num_layers:
            return f"it is for one of {stated!r} layers, and the model has {num_layers}"
        if (width := config_json.get("target_hidden_size") or decoder.hidden_size) != target.hidden_size:
            return f"it reads hidden states of width {width!r}, and the model's are {target.hidden_size}"
        if decoder.vocab_size != target.vocab_size:
            return f"it is for a vocabulary of {decoder.vocab_size:,}, and the model's has {target.vocab_size:,}"
        if max(self.aux_layers) > num_layers:
            return f"it reads layer {max(self.aux_layers)}, and the model has {num_layers}"
        if self.input_size != target.hidden_size and not (self.has_embedding and self.has_lm_head):
            return f"it borrows the model's embedding or LM head, whose width is not its own {decoder.hidden_size}"
        return None


class HeadWeights:
    """The weights that every head has. One that its config does not have is None."""

    def __init__(
        self, config: HeadConfig, weights: WeightProvider, names: Mapping[str, str] = {}, fc_inputs: int | None = None
    ) -> None:
        """`names` has the tensors that the checkpoint calls something else."""
        decoder, hidden_size = config.decoder, config.decoder.hidden_size
        self.fc = self.linear(weights, names.get("fc", "fc"), hidden_size, fc_inputs or config.aux_width)
        self.embedding = self.lm_head = None
        if config.has_embedding:
            self.embedding = self.linear(weights, "embed_tokens", decoder.vocab_size, hidden_size, is_embedding=True)
        if config.has_lm_head:
            name = names.get("lm_head", "lm_head")
            self.lm_head = self.linear(weights, name, config.draft_vocab_size, hidden_size, is_lm_head=True)
        self.final_norm = decoder.norm(weights, names.get("norm", "norm"))

    @staticmethod
    def linear(
        weights: WeightProvider,
        name: str,
        num_outputs: int,
        num_inputs: int,
        *,
        is_embedding: bool = False,
        is_lm_head: bool = False,
    ) -> Linear:
        projection = Projection.whole(name, num_outputs, num_inputs)
        return weights.linear(replace(projection, is_embedding=is_embedding, is_lm_head=is_lm_head))


class DraftHead(ABC):
    """A head with its own KV cache. Under tensor parallelism it runs whole on rank 0.

    The KV of a text's row depends only on that row's inputs, and never on attention to earlier rows.
    """

    has_own_kv: ClassVar[bool] = True  # If not, its cache has no layers, and it attends to the target's.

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
        target_kv: PagedKvCache,
    ) -> None:
        """`token_ids` has the target's token for each of the head's logits."""
        self.name = name
        self.config = config
        self.backend = loader.backend
        self.allocator = allocator
        self.kv_cache = PagedKvCache(self.backend, kv_layout, allocator.sizes)
        self.weight_bytes = config.inventory(loader.formats).num_bytes(self.backend)
        self._token_ids = self.backend.new_indices(token_ids)
        self._program_runner = self.backend.new_runner()
        self._weights = config.weights(loader)
        self._embedding = target.whole_embedding() if self._weights.embedding is None else self._weights.embedding
        self._lm_head = target.whole_lm_head() if self._weights.lm_head is None else self._weights.lm_head
        self._target, self._target_kv = target, target_kv
        self.shortlist = None
        if config.decoder.vocab_size == config.draft_vocab_size:
            self.shortlist = new_shortlist(self.backend, self._lm_head, config.draft_vocab_size)

    @property
    def attended_kv(self) -> PagedKvCache:
        """The cache that its passes attend to."""
        return self.kv_cache

    @property
    def slot_share(self) -> float:
        """As in `LatencyModel`."""
        return self.kv_cache.page_bytes / PAGE_TOKENS / self.weight_bytes

    def focus(self, texts: Sequence[TileCounts]) -> None:
        """Fills the shortlist for the texts that are drafted for next."""
        tiles = best_tiles(texts)
        for shortlist in self._shortlists():
            shortlist.keep(tiles)

    @abstractmethod
    def fuse(self, aux_hidden_states: Sequence[Activations]) -> Activations:
        """Combines the hidden states from the target's auxiliary layers into the head's input."""

    @abstractmethod
    def prefill(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        """Writes the KV of rows of the text, whose inputs come from `fuse`."""

    @abstractmethod
    def expand(self, segments: SegmentBatch, hidden_states: Activations | None) -> Sequence[Activations]:
        """Runs a drafting pass. Its first result is the logit rows' logits over the target's tokens."""

    def warm_up(self, max_requests: int) -> None:
        """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
        for num_rows, *shape in self.backend.warm_up_passes(self.attended_kv.attention_groups, range(max_requests + 1)):
            self.fuse([self._zeros(num_rows, self.config.target_hidden_size)] * len(self.config.aux_layers))
            hidden_states = self._zeros(num_rows, self.config.input_size)
            with self.allocator.borrowed(1) as page:
                self._warm_up_pass(SegmentBatch.of_one_page(page[0], num_rows, *shape), hidden_states)

    def time_pass(self, num_rows: int) -> float:
        """Measures the seconds that logits for `num_rows` rows take."""
        return self._time(self.expand, num_rows, 1, self.config.input_size)

    def _time(
        self, run: Callable[[SegmentBatch, Activations], object], num_rows: int, num_segments: int, width: int
    ) -> float:
        inputs = self._zeros(num_rows, width)
        with self.allocator.borrowed(1) as page:
            segments = SegmentBatch.of_one_page(page[0], num_rows, num_segments)
            started = self.backend.mark_time()
            run(segments, inputs)
            return self.backend.seconds_between(started, self.backend.mark_time())

    def _shortlists(self) -> list[Shortlist]:
        return [self.shortlist] if self.shortlist else []

    def _warm_up_pass(self, segments: SegmentBatch, hidden_states: Activations) -> None:
        self.expand(segments, hidden_states)

    def _zeros(self, num_rows: int, width: int) -> Activations:
        return self.backend.from_host(np.zeros((num_rows, width), np.float32))

    def _context(self, ops: ModelOps, rows: Rows) -> ForwardContext:
        return ForwardContext(
            backend=ops, tp_group=TensorParallelGroup(), kv_layout=self.attended_kv.layout, rows=rows, attend=ops.attend
        )

    def _logits(self, ops: ModelOps, hidden_states: Activations) -> Activations:
        return self._over_target_tokens(ops, ops.linear(hidden_states, self.shortlist or self._lm_head))

    def _over_target_tokens(self, ops: ModelOps, logits: Activations) -> Activations:
        if self.config.draft_vocab_size == (vocab_size := self.config.decoder.vocab_size):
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
        return self._program_runner.run(program, self.attended_kv.plan(segments), [hidden_states]).of_logit_rows

    def new_grower(self) -> Grower | None:
        groups, hidden_size = self.attended_kv.attention_groups, self.config.input_size
        return self.backend.new_grower(
            DraftProgram(lambda ops: partial(self._compute, ops), groups, hidden_size, writes_kv=self.has_own_kv)
        )

    @abstractmethod
    def _compute(self, ops: ModelOps, rows: Rows, hidden_states: Activations) -> Outputs: ...


def is_draft_head(config_json: Mapping[str, Any]) -> bool:
    """Tells a draft head from a model. The authors' configs may name Llama, so a draft vocabulary is a sign too."""
    is_marked = bool({"speculators_model_type", "draft_vocab_size", "dflash_config"} & config_json.keys())
    names = f"{config_json.get('architectures')} {config_json.get('model_type')}".lower()
    return is_marked or any(kind in names for kind in ("eagle3", "dflash", "dspark", "_assistant"))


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
