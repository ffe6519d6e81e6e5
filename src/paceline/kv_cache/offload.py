"""Moves offloaded KV between its store and the cache, in the steps that see all of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from paceline.backends.protocol import PAGE_TOKENS, Activations, AttentionPlan, PageTable
from paceline.backends.protocol import Attention as LayerAttention
from paceline.engine.model_runner import ModelRunner, Pass
from paceline.errors import FileError
from paceline.kv_cache.manager import OffloadPool, RequestKv
from paceline.kv_cache.partial.protocol import KvSelection
from paceline.models.attention import Attention
from paceline.models.decoder import Taps


class Streamed(NamedTuple):
    segment: int
    state: RequestKv
    selection: KvSelection
    end: int  # of the committed tokens
    table: PageTable
    source_layers: PageTable


class Offloader:
    """A fault of the store is left in `state.failure`, so that the rest of the batch goes on."""

    def __init__(self, model: ModelRunner, offload_pool: OffloadPool) -> None:
        self._model = model
        self._mover = model.new_mover(offload_pool.store)
        self._offload_pool = offload_pool

    def run(self, attention: Attention, taps: Taps, parts: Sequence[Streamed]) -> Pass:
        """Each layer is fetched while the one before it is computed."""
        fetches = {layer: self._fetch(parts, layer) for layer in range(min(2, self._offload_pool.layers))}

        def attend(qkv: Activations, plan: AttentionPlan, layer: int, settings: LayerAttention) -> Activations:
            _await(parts, fetches.pop(layer))
            attended = self._model.backend.attend(qkv, plan, layer, settings)
            for part in parts:
                if part.selection.retrieval:
                    self._copy_view(part, layer, attention)
            if layer + 2 < self._offload_pool.layers:  # into the staging pages that this layer had
                fetches[layer + 2] = self._fetch(parts, layer + 2)
            return attended

        try:
            result = self._model.run(attention, taps, attend)
        finally:
            for waits in fetches.values():  # nothing may still write to pages that are given back
                _await(parts, waits)
        for part in parts:
            self._store(part.state, part.end // PAGE_TOKENS)
        return result

    def _fetch(self, parts: Sequence[Streamed], layer: int) -> list[Callable[[], None]]:
        return [
            self._mover.fetch(
                [self._offload_pool.offset(page, layer) for page in part.state.pages[: part.state.stored]],
                part.source_layers[layer, 0, : part.state.stored].tolist(),
                part.table[layer, 0, : part.state.stored].tolist(),
            )
            for part in parts
        ]

    def _copy_view(self, part: Streamed, layer: int, attention: Attention) -> None:
        kept = part.selection.around(attention.chosen_blocks(part.segment, layer))
        view = part.state.view[: kept.shape[1]]
        self._mover.gather(layer, view, part.source_layers[layer, 0, kept], part.table[layer, 0, kept])

    def _store(self, state: RequestKv, blocks: int) -> None:
        with _noting_failure(state):
            while state.stored < blocks and not state.failure:
                self._mover.store(
                    state.page_in_memory(state.stored), self._offload_pool.offset(state.pages[state.stored], 0)
                )
                state.stored += 1


def _await(parts: Sequence[Streamed], waits: Sequence[Callable[[], None]]) -> None:
    for part, wait in zip(parts, waits, strict=True):
        with _noting_failure(part.state):
            wait()


@contextmanager
def _noting_failure(state: RequestKv) -> Iterator[None]:
    try:
        yield
    except FileError as error:
        state.failure = str(error)
