"""The EAGLE-3 head: one layer that drafts from the target's own features.

Position t pairs the target's feature of token t with token t + 1, and gives logits for token t + 2.
"""

import time
from collections.abc import Sequence

import numpy as np

from paceline.backends.protocol import PAGE_TOKENS, Activations, Outputs, Rows, Segment, shared_table
from paceline.kv_cache.allocator import PageAllocator
from paceline.loader.eagle3_checkpoint import Eagle3Checkpoint
from paceline.models.attention import Attention
from paceline.models.decoder import Decoder
from paceline.models.layers import WeightLoader
from paceline.models.projections import WHOLE


class Eagle3Model:
    def __init__(self, checkpoint: Eagle3Checkpoint, target: Decoder, allocator: PageAllocator) -> None:
        config, backend = checkpoint.config, target.backend
        loader = WeightLoader(config.layer, backend, checkpoint.weights, checkpoint.weight_format)
        tables = {name: loader.linear(table) for name, table in config.tables.items()}
        self.name = f"the EAGLE-3 head {checkpoint.source.name} ({checkpoint.weight_format})"
        self.config = config
        self.backend = backend
        self.allocator = allocator
        self.kv_shape = checkpoint.kv_shape
        self.weight_bytes = checkpoint.weight_bytes(backend)
        self.slot_share = backend.page_bytes(self.kv_shape) / PAGE_TOKENS / self.weight_bytes
        self._token_ids = backend.new_indices(checkpoint.token_ids)
        self._heads = WHOLE.heads(config.layer)
        self._cache = backend.new_cache(checkpoint.kv_shape, allocator.pool.size)
        self._runner = backend.new_runner()
        self._feature_norms = [
            loader.norm(f"fc_norm.{index}", config.target_hidden_size) if config.fc_norm else None
            for index in range(len(config.aux_layers))
        ]
        self._input_norm = loader.norm("input_norm", config.feature_width) if config.norm_before_fc else None
        self._fc = tables["fc"]
        self._embedding = tables["embed_tokens"] if "embed_tokens" in tables else target.whole_table(0)
        self._hidden_norm = loader.norm(config.prefix + "hidden_norm")
        self._layer = loader.layer(config.prefix, 2 * config.layer.hidden_size)
        self._final_norm = loader.norm("norm")
        self._lm_head = tables["lm_head"] if "lm_head" in tables else target.whole_table(-1)

    def fuse(self, features: Sequence[Activations]) -> Activations:
        """The states that stand for the target's tapped layers."""
        ops = self.backend
        normed = [ops.normalize(one, norm) for one, norm in zip(features, self._feature_norms, strict=True)]
        return ops.linear(ops.join_columns(normed), self._fc, self._input_norm)

    def forward(self, segments: Sequence[Segment], states: Activations) -> tuple[Activations, Activations]:
        """Writes the rows' KV. For the logit rows, returns logits over the target's tokens and the next states."""
        attention = Attention(self.backend, self._heads, self._cache, segments)
        logits, next_states = self._runner.run(self._compute, attention.rows, [states]).of_logit_rows
        return logits, next_states

    def copy_slots(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self.backend.copy_slots(self._cache, sources, targets)

    def _compute(self, rows: Rows, states: Activations) -> Outputs:
        ops, config, layer = self.backend, self.config, self._layer
        embedded = ops.embed(self._embedding, rows.token_ids)
        normed = ops.normalize(states, self._hidden_norm)
        qkv = ops.linear(ops.join_columns([ops.normalize(embedded, layer.attention_norm), normed]), layer.qkv)
        attended = ops.attend(qkv, rows.plans[0], 0, layer.attention)
        residual = normed if config.norm_before_residual else states
        hidden_states = layer.finish(
            ops, ops.take_rows(attended, rows.logit_rows), ops.take_rows(residual, rows.logit_rows)
        )
        output = ops.normalize(hidden_states, self._final_norm)
        logits = ops.linear(output, self._lm_head)
        if config.draft_vocab_size != config.layer.vocab_size:
            logits = ops.scatter_columns(logits, self._token_ids, config.layer.vocab_size)
        return Outputs([logits, output if config.norm_output else hidden_states])

    def time_pass(self, rows: int) -> float:
        """Seconds to compute logits for at most a page of rows."""
        states = self.backend.from_host(np.zeros((rows, self.config.layer.hidden_size), np.float32))
        with self.allocator.borrowed(rows) as pages:
            started = time.perf_counter()
            self.forward([Segment([0] * rows, range(rows), rows, shared_table(pages), logit_rows=rows)], states)
            self.backend.synchronize()
            return time.perf_counter() - started
