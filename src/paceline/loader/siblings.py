"""Which small model drafts for a model by default."""

from paceline.models.config import ModelConfig
from paceline.models.projections import linear_shapes

_MIN_SIZE_RATIO = 4  # a drafter nearer the target's size rarely pays

# (family, vocabulary sizes, sibling, its parameters). Matching by config rather than by name also serves
# fine-tunes and local copies; the tokenizers are compared before a sibling is used.
_SIBLINGS = (
    ("llama", {49152}, "HuggingFaceTB/SmolLM2-135M-Instruct", 135e6),
    ("llama", {128256}, "meta-llama/Llama-3.2-1B-Instruct", 1.24e9),
    ("qwen2", {151936, 152064}, "Qwen/Qwen2.5-0.5B-Instruct", 0.49e9),
    ("qwen2", {151936, 152064}, "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", 1.78e9),
    ("qwen3", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
    ("qwen3_moe", {151936}, "Qwen/Qwen3-0.6B", 0.6e9),
)


def known_siblings(config: ModelConfig) -> list[str]:
    parameters = sum(shape.outputs * shape.inputs for shape in linear_shapes(config, config.dtype))
    return [
        name
        for family, vocabs, name, size in _SIBLINGS
        if family == config.family and config.vocab_size in vocabs and parameters >= _MIN_SIZE_RATIO * size
    ]
