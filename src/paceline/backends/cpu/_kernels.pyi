import enum
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

def instruction_sets() -> list[str]: ...

class Format(enum.Enum):
    float32 = 0
    float16 = 1
    bfloat16 = 2
    int8 = 3
    q4_0 = 4
    q5_0 = 5
    q8_0 = 6
    q4_k = 7
    q5_k = 8
    q6_k = 9
    iq4_nl = 10
    iq4_xs = 11
    w4_g32 = 12
    w4_g128 = 13
    w8_g32 = 14
    w8_g128 = 15

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu_tanh = 2

class Matrix:
    def __init__(self, values: NDArray[np.float32], /) -> None: ...
    @property
    def rows(self) -> int: ...

class Weight:
    def __init__(
        self, outputs: int, inputs: int, format: Format, activation: Activation, columns: Sequence[int], /
    ) -> None: ...
    @staticmethod
    def bytes_for(outputs: int, stored_inputs: int, format: Format, activation: Activation, /) -> int: ...
    def set_bias(self, bias: NDArray[np.float32], /) -> None: ...

class Norm:
    def __init__(self, weight: NDArray[np.float32], epsilon: float, /) -> None: ...

class KvCache:
    def __init__(self, layers: int, kv_heads: int, head_dim: int, pages: int, format: Format, /) -> None: ...
    @staticmethod
    def page_bytes(layers: int, kv_heads: int, head_dim: int, format: Format, /) -> int: ...
    def bytes(self) -> NDArray[np.uint8]: ...

class Reduction(enum.Enum):
    mean = 0
    max = 1
    last = 2

class Rope:
    def __init__(self, frequencies: Sequence[float], scale: float, /) -> None: ...

class Attention:
    def __init__(self, scale: float, rope: Rope | None, query_norm: Norm | None, key_norm: Norm | None) -> None: ...

class Segment:
    def __init__(
        self, positions: Sequence[int], length: int, parents: Sequence[int], pages: NDArray[np.int32], /
    ) -> None: ...
    def set_source_layers(self, source_layers: NDArray[np.int32], /) -> None: ...
    def retrieve(
        self,
        first_block: int,
        end_block: int,
        count: int,
        chain_rows: int,
        reduction: Reduction,
        summary_pages: Sequence[int],
        summarized: int,
        lookahead: int,
        /,
    ) -> None: ...

class AttentionPlan: ...

class SampleSpec:
    def __init__(
        self,
        row: int,
        noise_key: int,
        temperature: float,
        top_k: int,
        top_p: float,
        min_p: float,
        bias: Mapping[int, float],
        repeated: Sequence[int],
        repetition_penalty: float,
        penalties: Mapping[int, float],
        /,
    ) -> None: ...
    def allow_only(self, mask: bytes, /) -> None: ...

class Device:
    def __init__(self, threads: int, instruction_set: str, /) -> None: ...
    @property
    def instruction_set(self) -> str: ...
    def synchronize(self) -> None: ...
    def pack(self, weight: Weight, first_output: int, rows: NDArray[np.uint8], format: Format, /) -> None: ...
    def pack_coded(self, weight: Weight, first_output: int, rows: NDArray[np.uint8], /) -> None: ...
    def plan(
        self, cache: KvCache, segments: Sequence[Segment], num_heads: int, sliding_window: int | None
    ) -> AttentionPlan: ...
    def embed(self, table: Weight, token_ids: Sequence[int], /) -> Matrix: ...
    def take_rows(self, input: Matrix, rows: Sequence[int], /) -> Matrix: ...
    def stack_rows(self, parts: Sequence[Matrix], /) -> Matrix: ...
    def join_columns(self, parts: Sequence[Matrix], /) -> Matrix: ...
    def scatter_columns(self, input: Matrix, columns: NDArray[np.int32], width: int, /) -> Matrix: ...
    def normalize(self, input: Matrix, norm: Norm, /) -> Matrix: ...
    def linear(self, input: Matrix, weight: Weight, norm: Norm | None, residual: Matrix | None) -> Matrix: ...
    def gate(self, gates: Matrix, ups: Matrix, activation: Activation, residual: Matrix | None) -> Matrix: ...
    def attend(self, qkv: Matrix, plan: AttentionPlan, layer: int, attention: Attention, /) -> Matrix: ...
    def copy_slots(self, cache: KvCache, sources: Sequence[int], targets: Sequence[int], /) -> None: ...
    def chosen_blocks(self, plan: AttentionPlan, segment: int, layer: int, /) -> list[int]: ...
    def download(self, matrix: Matrix, /) -> NDArray[np.float32]: ...
    def sample(
        self, logits: Matrix, vocab_size: int, sample_specs: Sequence[SampleSpec], count: int, spread: float, /
    ) -> tuple[list[int], list[float]]: ...
