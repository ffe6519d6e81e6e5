"""The EAGLE-3 head: one decoder layer that drafts from the target's own hidden states.

Position t pairs the target's auxiliary hidden states of token t with token t + 1, and gives logits for token t + 2.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from paceline.backends.growth import DraftProgram, Grower
from paceline.backends.protocol import Activations, Backend, Outputs, Rows
from paceline.backends.segments import PAGE_TOKENS, Segment, SegmentBatch, ints, pages_for, shared_table
from paceline.distributed.shard import TensorParallelGroup
from paceline.kv_cache.allocator import PageAllocator
from paceline.kv_cache.groups import KvCacheLayout, PagedKvCache
from paceline.models.decoder import Decoder
from paceline.models.eagle3_config import Eagle3Config, Eagle3Weights
from paceline.models.layers import ForwardContext
from paceline.models.weight_loader import WeightLoader


class Eagle3Model:
    """An EAGLE-3 head with its own KV cache. Under tensor parallelism it runs whole on rank 0."""

    def __init__(
        self,
        config: Eagle3Config,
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
        self.kv_cache = PagedKvCache(self.backend, kv_layout, allocator.pool.size)
        self.weight_bytes = config.inventory(loader.formats).num_bytes(self.backend)
        self.slot_share = self.kv_cache.page_bytes / PAGE_TOKENS / self.weight_bytes  # see LatencyModel
        self._token_ids = self.backend.new_indices(token_ids)
        self._program_runner = self.backend.new_runner()
        self._weights = Eagle3Weights(config, loader)
        self._embedding = self._weights.embedding if config.has_embedding else target.whole_embedding()
        self._lm_head = self._weights.lm_head if config.has_lm_head else target.whole_lm_head()

    def fuse(self, aux_hidden_states: Sequence[Activations]) -> Activations:
        """Combines the hidden states from the target's auxiliary layers into the head's input."""
        ops, weights = self.backend, self._weights
        normed = [ops.normalize(states, norm) for states, norm in zip(aux_hidden_states, weights.fc_norms, strict=True)]
        return ops.linear(ops.join_columns(normed), weights.fc, weights.input_norm)

    def expand(self, segments: SegmentBatch, hidden_states: Activations) -> Sequence[Activations]:
        """Writes KV. For the logit rows, returns logits over the target's tokens, and the next hidden states."""
        program = partial(self._compute, self.backend)
        return self._program_runner.run(program, self.kv_cache.plan(segments), [hidden_states]).of_logit_rows

    def new_grower(self) -> Grower | None:
        groups, hidden_size = self.kv_cache.attention_groups, self.config.decoder.hidden_size
        return self.backend.new_grower(DraftProgram(lambda ops: partial(self._compute, ops), groups, hidden_size))

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.kv_cache.copy_slots(ints(sources)[None], ints(targets)[None])

    def warm_up(self) -> None:
        """Compiles kernels and records graphs now, so that the first requests do not wait for that."""
        for num_rows, num_segments in self.backend.warm_up_passes(self.kv_cache.attention_groups):
            hidden_states = self.backend.from_host(np.zeros((num_rows, self.config.decoder.hidden_size), np.float32))
            self.fuse([hidden_states] * len(self.config.aux_layers))
            with self.allocator.borrowed(1) as page:
                self.expand(SegmentBatch.of_one_page(page[0], num_rows, num_segments), hidden_states)

    def time_pass(self, num_rows: int) -> float:
        """Measures the seconds that logits for `num_rows` rows take."""
        hidden_states = self.backend.from_host(np.zeros((num_rows, self.config.decoder.hidden_size), np.float32))
        with self.allocator.borrowed(1) as page:
            table = shared_table(page * pages_for(num_rows))
            segments = SegmentBatch.of([Segment([0] * num_rows, range(num_rows), num_rows, table, logit_rows=num_rows)])
            started = self.backend.mark_time()
            self.expand(segments, hidden_states)
            return self.backend.seconds_between(started, self.backend.mark_time())

    def _compute(self, ops: Backend, rows: Rows, hidden_states: Activations) -> Outputs:
        config, weights = self.config, self._weights
        context = ForwardContext(
            backend=ops, tp_group=TensorParallelGroup(), kv_layout=self.kv_cache.layout, rows=rows, attend=ops.attend
        )
        embedded = ops.normalize(ops.embed(self._embedding, rows.token_ids), weights.layer.input_norm)
        normed = ops.normalize(hidden_states, weights.hidden_norm)
        attended = weights.layer.attention.attend(context, ops.join_columns([embedded, normed]), norm=None)
        residual = normed if config.norm_before_residual else hidden_states
        hidden_states = weights.layer.after_attention(
            context, ops.take_rows(attended, rows.logit_rows), ops.take_rows(residual, rows.logit_rows)
        )
        output = ops.normalize(hidden_states, weights.final_norm)
        logits = ops.linear(output, self._lm_head)
        if config.draft_vocab_size != config.decoder.vocab_size:
            logits = ops.scatter_columns(logits, self._token_ids, config.decoder.vocab_size)
        return Outputs([logits, output if config.norm_output else hidden_states])
