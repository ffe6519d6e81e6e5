"""Chooses the small model that drafts for a target by default."""

from collections.abc import Mapping
from typing import NamedTuple

from paceline.loader.checkpoint import list_weights
from paceline.models.spec import ModelSpec, MoeSpec
from paceline.models.weight_loader import WeightFormats

_MIN_SIZE_RATIO = 4  # a drafter that is nearer to the target's size rarely pays


class _Sibling(NamedTuple):
    """Targets are matched by config and not by name, which also serves fine-tunes and local copies."""

    model_type: str
    vocab_sizes: set[int]
    name: str
    num_parameters: float
    telltale_token: str | None = None  # that the target must have, where two families share a config


_SIBLINGS = (
    _Sibling("llama", {49152}, "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    _Sibling("llama", {128256}, "meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    _Sibling("qwen2", {151936, 152064}, "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", 1.78e9, "<\uff5cUser\uff5c>"),
    _Sibling("qwen2", {151936, 152064}, "Qwen/Qwen2.5-0.5B-Instruct", 0.49e9),
    _Sibling("qwen3", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
    _Sibling("qwen3_moe", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
    _Sibling("qwen3_5_text", {248320}, "Qwen/Qwen3.5-0.8B", 0.75e9),
    _Sibling("qwen3_5_moe_text", {248320}, "Qwen/Qwen3.5-0.8B", 0.75e9),
    _Sibling("granite", {100352}, "ibm-granite/granite-4.0-350m", 0.35e9),
    _Sibling("granitemoehybrid", {100352}, "ibm-granite/granite-4.0-350m", 0.35e9),
    _Sibling("olmo2", {100352}, "allenai/OLMo-2-0425-1B-Instruct", 1.48e9),
)
# It drafts for any other target that is large enough, through text. Few models are as small and as good, and its
# Apache 2.0 licence needs no sign-in and restricts no use.
_GENERAL = _SIBLINGS[0]


def default_draft_models(target: ModelSpec, vocabulary: Mapping[int, str]) -> list[str]:
    """The names of the models to try, in order."""
    num_parameters = _num_active_parameters(target)
    siblings = [
        sibling
        for sibling in _SIBLINGS
        if sibling.model_type == target.model_type
        and target.vocab_size in sibling.vocab_sizes
        and (sibling.telltale_token is None or sibling.telltale_token in vocabulary.values())
    ]
    names = [model.name for model in (*siblings, _GENERAL) if num_parameters >= _MIN_SIZE_RATIO * model.num_parameters]
    return list(dict.fromkeys(names))


def _num_active_parameters(target: ModelSpec) -> int:
    """A mixture decodes as fast as a model that has only the experts of one token."""
    mixtures = [layer.mlp for layer in target.layers if isinstance(layer.mlp, MoeSpec)]
    num_idle_columns = sum((mlp.num_experts - mlp.routing.active) * mlp.intermediate_size for mlp in mixtures)
    return list_weights(target, WeightFormats(target.dtype)).num_parameters - 3 * target.hidden_size * num_idle_columns
