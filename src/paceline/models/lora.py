"""Applies LoRA adapters to a model that knows nothing of them.

A model computes with `ForwardContext.backend`. In a pass that has adapters, that is an `AdaptedOps`, which finds the
updates of each matrix by its handle. Any other pass gets the back end itself, and pays nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol, cast

import torch

from paceline.backends.handles import Activations, AttentionPlan, HostIndices, Indices, Linear, Lora, Norm, RowAdapters
from paceline.backends.interfaces.operations import ModelOps
from paceline.backends.lora import LoraPart
from paceline.backends.protocol import Backend
from paceline.backends.shapes import LinearShape
from paceline.models.weight_loader import Projection, WeightLoader

# What adapters call these two matrices, even where a checkpoint has one tensor for both.
EMBEDDING, LM_HEAD = "model.embed_tokens", "lm_head"
# An embedding's adapters each select their own columns from all of their group's, so a group's memory is quadratic.
_MAX_GROUP_RANKS = 1024


class LoraReader(Protocol):
    def parts(self, matrix: str) -> list[LoraPart]:
        """Reads the updates of a checkpoint's whole matrix, which goes by `Matrix.name`.

        An embedding counts as a matrix whose inputs are the tokens.
        """


class _EmbeddingLora(NamedTuple):
    """A lookup gives a token's column of each A in a group. A product with zeros as its base then expands its own."""

    table: Linear
    expansion: Lora


class Adapters:
    """One rank's part of a model's adapters. Number 0 is the model as it was named, which may be an adapter too."""

    def __init__(self, loader: WeightLoader, readers: Sequence[LoraReader | None]) -> None:
        """Packs the updates of the matrices that `loader` has loaded."""
        self.count = len(readers)
        self.has_first = readers[0] is not None
        # Both are by the identity of the base's handle.
        self.products: dict[int, Lora] = {}
        self.embeddings: dict[int, list[_EmbeddingLora]] = {}
        self._backend = loader.backend
        for projection, handle in loader.dense:
            if projection.is_embedding:
                name = EMBEDDING if projection.parts[0].name == LM_HEAD else projection.parts[0].name
                if any(updates := [reader.parts(name) if reader else [] for reader in readers]):
                    self.embeddings[id(handle)] = [self._new_embedding(projection, one) for one in _groups(updates)]
            if projection.is_embedding and not projection.is_lm_head:
                continue
            if any(updates := [_local_parts(reader, projection) if reader else [] for reader in readers]):
                self.products[id(handle)] = self._backend.new_lora(handle, updates)

    def applied_to(self, plan: AttentionPlan) -> ModelOps:
        """Returns the operations for a pass over the plan's rows."""
        return cast(ModelOps, AdaptedOps(self._backend, self, plan))

    def _new_embedding(self, projection: Projection, updates: Sequence[Sequence[LoraPart]]) -> _EmbeddingLora:
        tokens, width = projection.parts[0].outputs, projection.num_inputs
        table = torch.cat([part.a for parts in updates for part in parts])[:, tokens.start : tokens.stop].T
        num_ranks = table.shape[1]
        selectors = iter(torch.split(torch.eye(num_ranks), [len(part.a) for parts in updates for part in parts]))
        expansions = [[part._replace(a=next(selectors)) for part in parts] for parts in updates]
        shape = LinearShape(len(tokens), num_ranks, str(table.dtype).removeprefix("torch."), is_embedding=True)
        zeros = self._backend.new_linear(LinearShape(width, num_ranks, "float32"), [torch.zeros(width, num_ranks)])
        return _EmbeddingLora(
            self._backend.new_linear(shape, [table.contiguous()]), self._backend.new_lora(zeros, expansions)
        )


@dataclass
class AdaptedOps:
    """A back end's `ModelOps`, in which each row's products and lookups take that row's adapter."""

    _backend: Backend
    _adapters: Adapters
    _plan: AttentionPlan
    _rows: HostIndices | Indices | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def of_rows(self, rows: HostIndices | Indices) -> ModelOps:
        """Returns the operations for these rows of the pass, once the others have left it."""
        assert self._rows is None
        return cast(ModelOps, replace(self, _rows=rows))

    def linear(
        self, x: Activations, weight: Linear, norm: Norm | None = None, residual: Activations | None = None
    ) -> Activations:
        if (lora := self._adapters.products.get(id(weight))) is None:
            return self._backend.linear(x, weight, norm, residual)
        return self._backend.lora_linear(x, lora, self._row_adapters, norm, residual)

    def embed(self, table: Linear, token_ids: HostIndices | Indices) -> Activations:
        return self._looked_up(table, lambda one: self._backend.embed(one, token_ids))

    def embed_part(self, table: Linear, token_ids: HostIndices | Indices, token_range: range) -> Activations:
        return self._looked_up(table, lambda one: self._backend.embed_part(one, token_ids, token_range))

    def _looked_up(self, table: Linear, look_up: Callable[[Linear], Activations]) -> Activations:
        x = look_up(table)
        for lora in self._adapters.embeddings.get(id(table), ()):
            x = self._backend.lora_linear(look_up(lora.table), lora.expansion, self._row_adapters, None, x)
        return x

    @cached_property
    def _row_adapters(self) -> RowAdapters:
        return self._backend.row_adapters(self._plan, self._adapters.count, self._rows)


def _groups(updates: Sequence[list[LoraPart]]) -> list[list[list[LoraPart]]]:
    """Each group has a place for every adapter, which is empty for those of the other groups."""
    groups: list[list[list[LoraPart]]] = []
    num_ranks = 0
    for number, parts in enumerate(updates):
        if parts:
            rank = sum(len(part.a) for part in parts)
            if not groups or num_ranks + rank > _MAX_GROUP_RANKS:
                groups.append([[] for _ in updates])
                num_ranks = 0
            groups[-1][number] = parts
            num_ranks += rank
    return groups


def _local_parts(reader: LoraReader, projection: Projection) -> list[LoraPart]:
    """Cuts an adapter's updates as the projection cuts and stacks their matrices.

    Where ranks share the inputs, each shrinks its own. Expanding is linear, so their all-reduce sums the updates too.
    """

    @cache
    def read(name: str) -> list[LoraPart]:
        columns = slice(projection.inputs.start, projection.inputs.stop)
        return [part._replace(a=part.a[:, columns]) for part in reader.parts(name)]

    parts, first_output = [], 0
    for matrix in projection.parts:
        for part in read(LM_HEAD if projection.is_lm_head else matrix.name):
            start, stop = max(matrix.outputs.start, part.first_output), min(matrix.outputs.stop, part.outputs.stop)
            if start < stop:
                b = part.b[start - part.first_output : stop - part.first_output]
                parts.append(part._replace(first_output=first_output + start - matrix.outputs.start, b=b))
        first_output += len(matrix.outputs)
    return parts
