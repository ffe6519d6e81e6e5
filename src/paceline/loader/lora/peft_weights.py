"""Finds the matrix of the base that each of a peft adapter's tensors updates."""

import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.errors import ModelError
from paceline.loader.lora.base import Base, Pairs, StoredPair, unsupported
from paceline.loader.lora.peft_config import PeftConfig
from paceline.loader.source import ADAPTER_CONFIG, ModelSource
from paceline.loader.weights import PickledWeights, SafetensorsWeights, StoredWeights, text_model_name
from paceline.models.lora import EMBEDDING, LM_HEAD
from paceline.models.weight_loader import TensorReader

_SAFETENSORS, _PICKLE = "adapter_model.safetensors", "adapter_model.bin"
_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+?)(?:\.base_layer)*\.(?:lora_([AB])\.weight|lora_embedding_([AB]))")
_COPY = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
_EXPERTS = re.compile(r"\.experts(\.|$)|block_sparse_moe\.(in|out)put_linear")
# These parts of a multimodal model play no part in a text's logits.
_TOWERS = re.compile(r"(model\.)?(vision_|visual\.|audio_|multi_modal_projector\.|embed_(vision|audio)\.)")
_IN_LAYER = re.compile(r"(.*?\blayers\.)(\d+)\.(.+)")
# What a layer's module is in a base that has no matrix of its name.
_OTHER_NAMES = {
    "block_sparse_moe.router": ["block_sparse_moe.router.layer"],  # transformers renames Granite's as it loads it.
    # A GGUF file of Granite 4 has the matrices of Granite 3.
    "shared_mlp.input_linear": ["mlp.gate_proj", "mlp.up_proj"],
    "shared_mlp.output_linear": ["mlp.down_proj"],
}
# How far a row of a copy may be from the base's, as a share of its length. The first allows for rounding to bfloat16.
_FLOAT_TOLERANCE, _QUANTIZED_TOLERANCE = 0.01, 0.6


class BaseCopy(NamedTuple):
    """peft saves the embedding and the LM head whole if they are adapted, and loads them over the base's."""

    matrix: str
    weights: StoredWeights
    tensor: str

    def equals(self, base: TensorReader, matrix: str, vocab_size: int, *, is_quantized: bool) -> bool:
        num_rows, num_columns = self.weights.shapes[self.tensor]
        tolerance, first = _QUANTIZED_TOLERANCE if is_quantized else _FLOAT_TOLERANCE, 0
        for block in base.matrix(f"{matrix}.weight", vocab_size, num_columns):
            rows = range(first, first := first + len(block))
            own = torch.cat(list(self.weights.matrix(self.tensor, num_rows, num_columns, rows))).float()
            if ((own - block).norm(dim=1) > tolerance * own.norm(dim=1) + 1e-5).any():
                return False
        return True


def read_peft_weights(
    source: ModelSource, config: PeftConfig, base: Base, *, quiet: bool
) -> tuple[Pairs, list[BaseCopy]]:
    weights = _open(source, quiet=quiet)
    factors: dict[str, dict[str, str]] = {}  # by module, the names of its A and its B
    copies = []
    for tensor, shape in weights.shapes.items():
        name = tensor.removeprefix(_PREFIX)
        if _EXPERTS.search(name):
            setting = "target_parameters" if config.parameters else "target_modules"
            raise unsupported(source.name, f"adapters on experts ({setting} covers {name.partition('.lora_')[0]})")
        if _TOWERS.match(name):
            continue
        if match := _FACTOR.fullmatch(name):
            factors.setdefault(match[1], {})[match[2] or match[3]] = tensor
        elif (match := _COPY.fullmatch(name)) and (matrix := text_model_name(match[1])) in (EMBEDDING, LM_HEAD):
            if shape[1:] != [base.spec.hidden_size]:
                raise base.mismatch(source.name, f"its {matrix} has the shape {shape}")
            if not base.has_vocab_size(shape[0]):
                tokens = f"{shape[0]:,} rows in {matrix}, and {base.name} has {base.spec.vocab_size:,}"
                raise unsupported(source.name, f"added tokens ({tokens})")
            copies.append(BaseCopy(matrix, weights, tensor))
        else:
            setting = "bias" if name.endswith(".bias") else "use_dora" if "magnitude" in name else "modules_to_save"
            raise unsupported(source.name, f"the tensor {name} (as {setting} gives)")
    pairs: Pairs = {}
    for module, tensors in factors.items():
        for matrix, pair in _pairs_of(source.name, module, tensors, weights, config, base):
            if pairs.setdefault(matrix, [pair]) != [pair]:
                raise ModelError(f"{source.name} is damaged: it updates {matrix} twice; download it again")
    _check_is_whole(source.name, factors.keys(), pairs, config, base)
    return pairs, copies


def _open(source: ModelSource, *, quiet: bool) -> StoredWeights:
    if not source.has_file(_SAFETENSORS) and source.has_file(_PICKLE):
        return PickledWeights(source.name, source.weights_file(_PICKLE, quiet=quiet))
    return SafetensorsWeights(source, quiet=quiet, filename=_SAFETENSORS)


def _pairs_of(
    adapter: str, module: str, tensors: dict[str, str], weights: StoredWeights, config: PeftConfig, base: Base
) -> Iterator[tuple[str, StoredPair]]:
    if missing := {"A", "B"} - tensors.keys():
        raise ModelError(f"{adapter} is damaged: {module} has no lora_{missing.pop()}; download it again")
    matrices = [text_model_name(module)]
    if matrices[0] in base.unused:
        return
    if matrices[0] not in base.shapes and (match := _IN_LAYER.fullmatch(matrices[0])):
        matrices = [f"{match[1]}{match[2]}.{name}" for name in _OTHER_NAMES.get(match[3], [match[3]])]
    if not base.shapes.keys() >= set(matrices):
        raise base.mismatch(adapter, f"it updates {module}, which is no matrix of that model")
    num_outputs, num_inputs = base.shapes[matrices[0]]
    a, b = tensors["A"], tensors["B"]
    sides = num_outputs * len(matrices), num_inputs
    if matrices == [EMBEDDING] and weights.shapes[a] and base.has_vocab_size(weights.shapes[a][-1]):
        sides = num_outputs, weights.shapes[a][-1]
    elif matrices == [LM_HEAD] and weights.shapes[b] and base.has_vocab_size(weights.shapes[b][0]):
        sides = weights.shapes[b][0], num_inputs
    if (rank := base.checked_rank(adapter, module, weights.shapes[a], weights.shapes[b], sides)) != config.rank(module):
        raise _disagreement(
            adapter, f"{module} has the rank {rank}, where r and rank_pattern give {config.rank(module)}"
        )
    if config.leaves_out(module):
        settings = "target_modules, layers_to_transform" if config.layers else "target_modules"
        raise _disagreement(adapter, f"it updates {module}, which {settings} and exclude_modules leave out")
    for index, matrix in enumerate(matrices):
        rows = slice(index * num_outputs, (index + 1) * num_outputs)
        yield matrix, StoredPair(0, partial(_read, weights, a, b, rows, num_inputs), config.scale(module))


def _read(weights: StoredWeights, a: str, b: str, rows: slice, num_inputs: int) -> tuple[Tensor, Tensor]:
    return weights.tensor(a, weights.shapes[a])[:, :num_inputs], weights.tensor(b, weights.shapes[b])[rows]


def _check_is_whole(adapter: str, modules: Collection[str], pairs: Pairs, config: PeftConfig, base: Base) -> None:
    """Every matrix that the config covers must be adapted."""
    in_layers = list(filter(None, map(_IN_LAYER.fullmatch, modules)))
    prefix = in_layers[0][1].removesuffix("layers.") if in_layers else "model."  # A multimodal model's is longer.
    kinds = {match[3] for match in in_layers}
    for matrix in sorted(base.shapes.keys() - pairs.keys()):
        match = _IN_LAYER.fullmatch(matrix)
        # Granite 4 has no modules of the names that its GGUF file gives its MLP, though target_modules often list them.
        if match and base.gguf_architecture == "granite" and match[3].startswith("mlp.") and match[3] not in kinds:
            continue
        module = matrix if matrix == LM_HEAD else prefix + matrix.removeprefix("model.")
        if config.needs(module):
            raise base.mismatch(adapter, f"it lacks {module}, which its target_modules cover, unless it is damaged")


def _disagreement(adapter: str, problem: str) -> ModelError:
    return ModelError(f"the weights and the {ADAPTER_CONFIG} of {adapter} do not belong together: {problem}")
