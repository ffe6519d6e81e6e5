"""The matrices of a decoder: their names and sizes in a checkpoint, and what a rank takes of each."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.backends.protocol import LinearShape
from paceline.distributed.shard import Shard
from paceline.models.config import ModelConfig

WHOLE = Shard()


@dataclass(frozen=True)
class Projection:
    """Checkpoint matrices that read the same input, stacked into one."""

    outputs: dict[str, int]
    inputs: int
    bias: bool = False
    gated: bool = False
    output_cuts: Mapping[str, range] = field(default_factory=dict)
    input_cut: range | None = None
    is_precise: bool = False  # never quantized

    @property
    def own_inputs(self) -> range:
        return self.input_cut or range(self.inputs)

    def own_outputs(self, name: str) -> range:
        return self.output_cuts.get(name, range(self.outputs[name]))

    def shape(self, weight_format: str) -> LinearShape:
        outputs = sum(len(self.own_outputs(name)) for name in self.outputs)
        stored_format = "float32" if self.is_precise else weight_format
        return LinearShape(outputs, len(self.own_inputs), stored_format, "silu" if self.gated else None)


def attention_projections(config: ModelConfig, shard: Shard = WHOLE, inputs: int | None = None) -> list[Projection]:
    """Into the heads, and out of them."""
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    own_queries, own_keys, _ = (
        range(heads.start * config.head_dim, heads.stop * config.head_dim) for heads in shard.heads(config)
    )
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    cuts = dict(zip(qkv, (own_queries, own_keys, own_keys), strict=True))
    has_bias = config.output_bias and shard.rank == 0  # the ranks' results are added up
    return [
        Projection(qkv, inputs or config.hidden_size, config.qkv_bias, output_cuts=cuts),
        Projection({"self_attn.o_proj": config.hidden_size}, queries, has_bias, input_cut=own_queries),
    ]


def mlp_projections(config: ModelConfig, shard: Shard = WHOLE) -> list[Projection]:
    return _up_and_down("mlp.", config.hidden_size, config.intermediate, config.mlp_bias, shard)


def expert_projections(config: ModelConfig, shard: Shard) -> list[Projection]:
    """Of one expert. Every rank has a part of each, so that their work is even wherever the tokens go."""
    assert config.moe is not None
    return _up_and_down("", config.hidden_size, config.moe.intermediate, False, shard)


def router_projection(config: ModelConfig) -> Projection:
    assert config.moe is not None
    return Projection({"mlp.gate": config.moe.experts}, config.hidden_size, is_precise=True)


def vocabulary_projections(config: ModelConfig, shard: Shard = WHOLE) -> list[Projection]:
    """The embedding, then the output matrix if that is another."""
    names = ["model.embed_tokens"] if config.tied_embeddings else ["model.embed_tokens", "lm_head"]
    own = shard.part(config.vocab_size)
    return [Projection({name: config.vocab_size}, config.hidden_size, output_cuts={name: own}) for name in names]


def linear_shapes(config: ModelConfig, weight_format: str, shard: Shard = WHOLE) -> list[LinearShape]:
    """Every matrix that the decoder packs."""

    def shapes(projections: list[Projection]) -> list[LinearShape]:
        return [projection.shape(weight_format) for projection in projections]

    sparse_layers = len(config.moe.layers) if config.moe else 0
    found = shapes(vocabulary_projections(config, shard)) + shapes(attention_projections(config, shard)) * config.layers
    found += shapes(mlp_projections(config, shard)) * (config.layers - sparse_layers)
    if config.moe:
        experts = shapes(expert_projections(config, shard)) * config.moe.experts
        found += (shapes([router_projection(config)]) + experts) * sparse_layers
    return found


def _up_and_down(prefix: str, hidden_size: int, width: int, bias: bool, shard: Shard) -> list[Projection]:
    names, own = (prefix + "gate_proj", prefix + "up_proj"), shard.part(width)
    return [
        Projection(dict.fromkeys(names, width), hidden_size, bias, gated=True, output_cuts=dict.fromkeys(names, own)),
        Projection({prefix + "down_proj": hidden_size}, width, bias and shard.rank == 0, input_cut=own),
    ]
