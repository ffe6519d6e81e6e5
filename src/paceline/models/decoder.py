"""The one decoder: Llama, Qwen2, Qwen3 and Qwen3-MoE differ only in their config."""

from collections.abc import Sequence

from paceline.backends.protocol import Activations, Indices, KvCache, Linear, Outputs, Rows, Segment
from paceline.models.attention import Attend, Attention
from paceline.models.layers import WeightLoader
from paceline.models.projections import vocabulary_projections


class Decoder:
    def __init__(self, loader: WeightLoader) -> None:
        config, shard = loader.config, loader.tp_group.shard
        self.config = config
        self.backend = loader.backend
        self.weight_format = loader.weight_format
        self.tp_group = loader.tp_group
        self.heads = shard.heads(config)
        sparse = config.moe.layers if config.moe else ()
        self._loader = loader if shard.size > 1 else None
        self._layers = [loader.layer(f"model.layers.{at}.", is_sparse=at in sparse) for at in range(config.layers)]
        self._final_norm = loader.norm("model.norm")
        self._tables = [loader.linear(projection) for projection in vocabulary_projections(config, shard)]

    def whole_table(self, index: int) -> Linear:
        """The embedding for 0 and the output matrix for -1, with the tokens of all ranks."""
        if self._loader is None:
            return self._tables[index]
        return self._loader.linear(vocabulary_projections(self.config)[index])

    def attention(self, cache: KvCache, segments: Sequence[Segment]) -> Attention:
        return Attention(self.backend, self.heads, cache, segments)

    def forward(self, tapped: Sequence[int], attend: Attend, rows: Rows) -> Outputs:
        """Writes the rows' KV. Returns the logits, and the residual stream where it enters the tapped layers."""
        ops, hidden_states, states = self.backend, self._embed(rows.token_ids), {}
        taps_output = len(self._layers) in tapped
        for index, layer in enumerate(self._layers):
            if index in tapped:
                states[index] = hidden_states
            qkv = ops.linear(hidden_states, layer.qkv, layer.attention_norm)
            attended = attend(qkv, rows.plans[0], index, layer.attention)
            if layer is self._layers[-1] and not taps_output:  # the other rows have left all that they will: their KV
                hidden_states, attended = (
                    ops.take_rows(hidden_states, rows.logit_rows),
                    ops.take_rows(attended, rows.logit_rows),
                )
            hidden_states = layer.finish(ops, attended, hidden_states)
        states[len(self._layers)] = hidden_states
        last = ops.take_rows(hidden_states, rows.logit_rows) if taps_output else hidden_states
        logits = self.tp_group.all_gather(ops.linear(last, self._tables[-1], self._final_norm), self.config.vocab_size)
        return Outputs([logits], [states[index] for index in tapped])

    def _embed(self, token_ids: Indices) -> Activations:
        shard = self.tp_group.shard
        if shard.size == 1:
            return self.backend.embed(self._tables[0], token_ids)
        return self.tp_group.all_reduce(
            self.backend.embed_part(self._tables[0], token_ids, shard.part(self.config.vocab_size))
        )
