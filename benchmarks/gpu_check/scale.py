"""How large the stages' models and batches are."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benchmarks.decoding import Load
from benchmarks.dummy_models import LLAMA_8B, QWEN_06B, QWEN_32B, TINY, Shape

Rows = Iterator[Mapping[str, Any]]


class Scale(NamedTuple):
    medium: Shape = LLAMA_8B
    large: Shape = QWEN_32B
    small: Shape = QWEN_06B
    load: Load = Load(1, warm_up_tokens=96, measured_tokens=160)
    pass_rows: Sequence[int] = (1, 8, 16, 32, 64, 128, 256, 512, 1024)
    head_batches: Sequence[int] = (1, 32)
    large_batches: Sequence[int] = (32, 64, 128)
    contexts: Sequence[int] = (10_000, 30_000, 60_000)
    pool_share: float = 0.8  # of the free memory, for the KV pool whose last pages are tried
    repeats: int = 20
    stages_and_warps: Sequence[tuple[int, int]] = ((2, 4), (3, 4), (5, 4), (3, 8), (5, 8))
    options: Mapping[str, Any] = {}  # of every engine


# Small enough for Triton's interpreter.
REHEARSAL = Scale(
    medium=TINY,
    large=TINY | {"num_hidden_layers": 1},
    small=TINY | {"num_hidden_layers": 1},
    load=Load(1, prompt_tokens=4, warm_up_tokens=1, measured_tokens=2),
    pass_rows=(1, 3),
    head_batches=(1,),
    large_batches=(2,),
    contexts=(80,),
    pool_share=1e-5,
    repeats=1,
    stages_and_warps=((3, 4),),
    options={"kv_budget": 16, "kv_sink": 16, "kv_window": 16, "max_model_len": 256, "draft_tokens": 1},
)
