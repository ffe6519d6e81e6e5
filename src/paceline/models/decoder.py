"""The decoder-only transformer that runs any `ModelSpec`: an embedding, the layers, a final norm and the LM head."""

from collections.abc import Sequence

from paceline.backends.protocol import Activations, Linear, Outputs
from paceline.distributed.shard import UNSHARDED, Shard
from paceline.models.layers import ForwardContext
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import Matrix, Projection, WeightProvider


class Decoder:
    """Holds one rank's weights. Under tensor parallelism the embedding and the LM head are split by tokens."""

    def __init__(self, spec: ModelSpec, weights: WeightProvider) -> None:
        self.spec = spec
        names = spec.names
        self._layers = [
            spec.layer_class(weights, spec, index, names.layer_prefix(index)) for index in range(len(spec.layers))
        ]
        self._final_norm = weights.norm(names.final_norm, spec.hidden_size, spec.norm_epsilon)
        self._embedding = weights.linear(self._by_token(names.embedding, weights.shard))
        if spec.tied_embeddings:
            self._lm_head = self._embedding
        else:
            self._lm_head = weights.linear(self._by_token(names.lm_head, weights.shard))
        self._sharded_weights = weights if weights.shard.size > 1 else None

    def whole_embedding(self) -> Linear:
        """The embedding of all tokens, for an EAGLE-3 head that has none. A rank with only a part loads it again."""
        return self._whole(self.spec.names.embedding, self._embedding)

    def whole_lm_head(self) -> Linear:
        """The same as `whole_embedding`, for the LM head."""
        names = self.spec.names
        return self._whole(names.embedding if self.spec.tied_embeddings else names.lm_head, self._lm_head)

    def forward(self, context: ForwardContext, aux_layers: Sequence[int]) -> Outputs:
        """Writes the rows' KV. Returns the logits, and the hidden states that enter each of `aux_layers`.

        The layer number one past the last stands for the output of the last layer.
        """
        ops, logit_rows = context.backend, context.rows.logit_rows
        num_layers = len(self._layers)
        keeps_all_rows = num_layers in aux_layers
        aux_hidden_states = {}
        hidden_states = self._embed(context)
        for index, layer in enumerate(self._layers):
            if index in aux_layers:
                aux_hidden_states[index] = hidden_states
            # In the last layer, only rows that need logits go through the MLP. The other rows are done once their
            # KV is written.
            drops_rows = index == num_layers - 1 and not keeps_all_rows
            hidden_states = layer.forward(context, hidden_states, logit_rows if drops_rows else None)
        if keeps_all_rows:
            aux_hidden_states[num_layers] = hidden_states
            hidden_states = ops.take_rows(hidden_states, logit_rows)
        local_logits = ops.linear(hidden_states, self._lm_head, self._final_norm)
        logits = context.tp_group.all_gather(local_logits, self.spec.vocab_size)
        return Outputs([logits], [aux_hidden_states[index] for index in aux_layers])

    def _embed(self, context: ForwardContext) -> Activations:
        ops, shard = context.backend, context.tp_group.shard
        if shard.size == 1:
            return ops.embed(self._embedding, context.rows.token_ids)
        local = ops.embed_part(self._embedding, context.rows.token_ids, shard.part(self.spec.vocab_size))
        return context.tp_group.all_reduce(local)

    def _by_token(self, name: str, shard: Shard) -> Projection:
        vocab_size, hidden_size = self.spec.vocab_size, self.spec.hidden_size
        matrix = Matrix(name, vocab_size, shard.part(vocab_size), is_sensitive=True)
        return Projection(parts=(matrix,), num_inputs=hidden_size, inputs=range(hidden_size))

    def _whole(self, name: str, local: Linear) -> Linear:
        if self._sharded_weights is None:
            return local
        return self._sharded_weights.linear(self._by_token(name, UNSHARDED))
