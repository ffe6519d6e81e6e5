"""A model before its weights are read: enough to check that it fits, and fits another."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline.backends.protocol import Backend, KvShape
from paceline.distributed.shard import Shard, TensorParallelGroup
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.loader.weights import DummyWeights, SafetensorsWeights
from paceline.models.config import ModelConfig, read_config
from paceline.models.decoder import Decoder
from paceline.models.layers import WeightLoader
from paceline.models.projections import WHOLE, linear_shapes
from paceline.utils.progress import Reporter


@dataclass(frozen=True)
class Checkpoint:
    source: ModelSource
    config: ModelConfig
    tokenizer: Tokenizer
    weight_format: str
    kv_shape: KvShape  # of the shard
    shard: Shard

    @classmethod
    def open(
        cls,
        source: ModelSource,
        *,
        quantization: str,
        dtype: str,
        kv_cache_dtype: str,
        overrides: Mapping[str, Any] | None = None,
        kv_follows_weights: bool = False,
        shard: Shard = WHOLE,
    ) -> Self:
        config = read_config(source, overrides)
        shard.check(source.name, config)
        dtype = config.dtype if dtype == "auto" else dtype
        if kv_cache_dtype == "auto":
            kv_cache_dtype = dtype if dtype == "float32" or kv_follows_weights else "float16"
        kv_shape = KvShape(config.layers, len(shard.heads(config).keys), config.head_dim, kv_cache_dtype)
        weight_format = dtype if quantization == "none" else quantization
        return cls(source, config, Tokenizer(source), weight_format, kv_shape, shard)

    def weight_bytes(self, backend: Backend) -> int:
        return sum(map(backend.linear_bytes, linear_shapes(self.config, self.weight_format, self.shard)))

    def weights(self, reporter: Reporter) -> SafetensorsWeights:
        """Downloads what is missing, and checks that every file is whole."""
        return SafetensorsWeights(self.source, quiet=reporter.quiet)

    def load(self, backend: Backend, reporter: Reporter, tp_group: TensorParallelGroup, *, dummy: bool) -> Decoder:
        weights = DummyWeights() if dummy else self.weights(reporter)
        with reporter.task(f"Loading {self.source.name}", self.weight_bytes(backend)) as advance:
            return Decoder(WeightLoader(self.config, backend, weights, self.weight_format, advance, tp_group))
