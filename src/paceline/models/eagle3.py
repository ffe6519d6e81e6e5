"""The EAGLE-3 head: one decoder layer that drafts from the target's own hidden states.

Position t pairs the target's auxiliary hidden states of token t with token t + 1, and gives logits for token t + 2.
"""

from collections.abc import Sequence

from paceline.backends.handles import Activations
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.program import Outputs, Rows
from paceline.models.draft_head import AutoregressiveHead
from paceline.models.eagle3_config import Eagle3Config, Eagle3Weights


class Eagle3Model(AutoregressiveHead):
    config: Eagle3Config
    _weights: Eagle3Weights

    def fuse(self, aux_hidden_states: Sequence[Activations]) -> Activations:
        ops, weights = self.backend, self._weights
        normed = [ops.normalize(states, norm) for states, norm in zip(aux_hidden_states, weights.fc_norms, strict=True)]
        return ops.linear(ops.join_columns(normed), weights.fc, weights.input_norm)

    def _compute(self, ops: ModelOps, rows: Rows, hidden_states: Activations) -> Outputs:
        config, weights, context = self.config, self._weights, self._context(ops, rows)
        embedded = ops.normalize(ops.embed(self._embedding, rows.token_ids), weights.layer.input_norm)
        normed = ops.normalize(hidden_states, weights.hidden_norm)
        attended = weights.layer.attention.attend(context, ops.join_columns([embedded, normed]), norm=None)
        residual = normed if config.norm_before_residual else hidden_states
        hidden_states = weights.layer.after_attention(
            context, ops.take_rows(attended, rows.logit_rows), ops.take_rows(residual, rows.logit_rows)
        )
        output = ops.normalize(hidden_states, weights.final_norm)
        return Outputs([self._logits(ops, output), output if config.norm_output else hidden_states])
