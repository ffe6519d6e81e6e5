"""How large the stages' models and batches are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.decoding import Load
from benchmarks.dummy_models import (
    GEMMA3_12B,
    GEMMA4_E4B,
    LLAMA_8B,
    QWEN35_9B,
    QWEN_06B,
    QWEN_30B_A3B,
    QWEN_32B,
    TINY,
    Shape,
)

Rows = Iterator[Mapping[str, Any]]


class Scale(NamedTuple):
    medium: Shape = LLAMA_8B
    large: Shape = QWEN_32B
    small: Shape = QWEN_06B
    mixture: Shape = QWEN_30B_A3B
    hybrid: Shape = QWEN35_9B
    windowed: Shape = GEMMA3_12B
    edge: Shape = GEMMA4_E4B
    quantized: Shape = LLAMA_8B  # whose rows must be whole blocks of a K-quant
    load: Load = Load(1, warm_up_tokens=96, measured_tokens=160)
    pass_rows: Sequence[int] = (1, 8, 16, 32, 64, 128, 256, 512, 1024)
    product_rows: Sequence[int] = (1, 16, 64, 256, 2048)
    plain_loads: Sequence[tuple[int, int]] = ((1, 512), (32, 512), (32, 128))  # requests, and tokens of each prompt
    prefills: Sequence[int] = (2048, 20_000, 60_000)
    head_batches: Sequence[int] = (1, 8, 32, 128)
    large_batches: Sequence[int] = (32, 64, 128)
    long_batch: int = 6
    contexts: Sequence[int] = (10_000, 30_000, 60_000)
    pool_share: float = 0.8  # of the free memory, for the KV pool whose last pages are tried
    repeats: int = 20
    options: Mapping[str, Any] = {}  # of every engine


# Small enough for Triton's interpreter.
_TINY_SIZES = {key: value for key, value in TINY.items() if key != "model_type"} | {"num_hidden_layers": 2}
_TINY_STATES = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_TINY_INPUTS = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": TINY["vocab_size"]}
_ONE_WIDE_LAYER = {"num_hidden_layers": 1, "head_dim": 128, "vocab_size": 260}
REHEARSAL = Scale(
    medium=TINY,
    large=TINY | {"num_hidden_layers": 1},
    small=TINY | {"num_hidden_layers": 1},
    mixture=QWEN_30B_A3B | _TINY_SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    hybrid=QWEN35_9B | _TINY_SIZES | _TINY_STATES | {"layer_types": ["linear_attention", "full_attention"]},
    windowed=GEMMA3_12B | _TINY_SIZES | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    edge=GEMMA4_E4B | _TINY_SIZES | _TINY_INPUTS | {"global_head_dim": 32},
    quantized=TINY | dict.fromkeys(["hidden_size", "intermediate_size"], 256) | _ONE_WIDE_LAYER,
    load=Load(1, prompt_tokens=4, warm_up_tokens=1, measured_tokens=2),
    pass_rows=(1, 3),
    product_rows=(1,),
    plain_loads=((1, 4),),
    prefills=(3,),
    head_batches=(1,),
    large_batches=(2,),
    long_batch=2,
    contexts=(80,),
    pool_share=1e-5,
    repeats=1,
    options={"kv_budget": 16, "kv_sink": 16, "kv_window": 16, "max_model_len": 256, "draft_tokens": 1},
)
