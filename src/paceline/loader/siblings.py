"""Chooses the small model that drafts for a target by default."""

from typing import NamedTuple

from paceline.loader.checkpoint import list_weights
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import WeightFormats

_MIN_SIZE_RATIO = 4  # a drafter that is nearer to the target's size rarely pays


class _Sibling(NamedTuple):
    """Targets are matched by config and not by name, which also serves fine-tunes and local copies.

    The tokenizers are compared before a sibling is used.
    """

    model_type: str
    vocab_sizes: set[int]
    name: str
    num_parameters: float


_SIBLINGS = (
    _Sibling("llama", {49152}, "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    _Sibling("llama", {128256}, "meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    _Sibling("qwen2", {151936, 152064}, "Qwen/Qwen2.5-0.5B-Instruct", 0.49e9),
    _Sibling("qwen2", {151936, 152064}, "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", 1.78e9),
    _Sibling("qwen3", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
    _Sibling("qwen3_moe", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
)


def known_siblings(target: ModelSpec) -> list[str]:
    """The names of the models to try, in order."""
    num_parameters = list_weights(target, WeightFormats(target.dtype)).num_parameters
    return [
        sibling.name
        for sibling in _SIBLINGS
        if sibling.model_type == target.model_type
        and target.vocab_size in sibling.vocab_sizes
        and num_parameters >= _MIN_SIZE_RATIO * sibling.num_parameters
    ]
