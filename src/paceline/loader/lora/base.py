"""What an adapter must fit: the matrices of its base, by the names that they have in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from paceline.errors import ModelError
from paceline.models.decoder import Decoder
from paceline.models.lora import EMBEDDING
from paceline.models.spec import ModelSpec
from paceline.models.weight_loader import WeightFormats, WeightInventory

MAX_RANK = 1024
_GEMMA3_ROW_MULTIPLE = 64


class StoredPair(NamedTuple):
    """The A and B that update a matrix, or its rows from `first_output` on. The fields are as in `LoraPart`."""

    first_output: int
    read: Callable[[], tuple[Tensor, Tensor]]
    scale: float


Pairs = dict[str, list[StoredPair]]  # by `Matrix.name`


@dataclass(frozen=True)
class Base:
    name: str
    spec: ModelSpec
    gguf_architecture: str | None  # if it is a GGUF file

    @cached_property
    def embeddings(self) -> set[str]:
        return {EMBEDDING, self.spec.names.per_layer_embedding}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each dense matrix. An embedding's inputs are the tokens."""
        inventory = WeightInventory(WeightFormats(self.spec.dtype))
        Decoder(replace(self.spec, tied_embeddings=False), inventory)
        shapes = {}
        for projection in inventory.dense:
            for part in projection.parts:
                sides = part.num_outputs, projection.num_inputs
                shapes[part.name] = sides[::-1] if projection.is_embedding else sides
        return shapes

    @cached_property
    def unused(self) -> set[str]:
        """Layers that share KV are often published with projections of their own, which nothing uses."""
        names = self.spec.names
        return {names.layer_prefix(i) + one for i in self.spec.shared_kv_layers for one in (names.key, names.value)}

    def has_vocab_size(self, num_rows: int) -> bool:
        """Gemma 3's checkpoints pad their embedding with rows that no token has, which llama.cpp's converter drops."""
        num_dropped = num_rows - self.spec.vocab_size
        is_padding = 0 < num_dropped <= _GEMMA3_ROW_MULTIPLE and num_rows % _GEMMA3_ROW_MULTIPLE == 0
        return not num_dropped or (is_padding and self.gguf_architecture == "gemma3")

    def checked_rank(self, adapter: str, matrix: str, a: list[int], b: list[int], sides: tuple[int, int]) -> int:
        """Takes the shapes of the A and the B that are to update a matrix with these outputs and inputs."""
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or not a[0]:
            raise ModelError(
                f"{adapter} is damaged: the A and B of {matrix} have the shapes {a} and {b}; download it again"
            )
        if a[0] > MAX_RANK:
            raise ModelError(f"{adapter} has a rank (r) of {a[0]:,}, and the limit is {MAX_RANK:,}; merge it instead")
        if (b[0], a[1]) != sides:
            raise self.mismatch(adapter, f"its {matrix} has the shape {[b[0], a[1]]} and not {list(sides)}")
        return a[0]

    def mismatch(self, adapter: str, reason: str) -> ModelError:
        return ModelError(
            f"{adapter} is an adapter for another base than {self.name}: {reason}; "
            "give the model that it was trained on, which is its base_model_name_or_path"
        )


def unsupported(adapter: str, what: str) -> ModelError:
    return ModelError(
        f"the adapter {adapter} has {what}, which Paceline does not implement; "
        "merge it into its model with peft's merge_and_unload, and give that"
    )
