"""Streams offloaded KV through the cache, layer by layer, in the steps that attend to all of a request."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from paceline.backends.interfaces.kv_memory import KvMover
from paceline.backends.segments import PAGE_TOKENS, PageArray
from paceline.errors import FileError
from paceline.kv_cache.manager import OffloadPool, RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvSelection

_STAGED_LAYERS = 2


class StreamedRequest(NamedTuple):
    """An offloaded request in a step that needs all its stored blocks."""

    request_id: int
    segment_index: int
    kv: RequestKv
    selection: KvSelection
    end: int  # the number of its tokens that have KV after the step, not counting the draft
    table: PageArray
    source_layers: PageArray


class OffloadStream:
    """Moves KV for one forward pass. Each layer is fetched while the layer before it is computed.

    A fault of the store fails only the request that it struck. It is noted in `errors`, and the pass goes on.
    """

    def __init__(self, pool: OffloadPool, mover: KvMover, requests: Sequence[StreamedRequest]) -> None:
        self.errors: dict[int, str] = {}  # by request id
        self._pool = pool
        self._mover = mover
        self._requests = requests
        self._fetches: dict[int, list[Callable[[], None]]] = {}  # for each layer in flight, a wait for each request

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Surrounds the pass. After the pass it writes the blocks that have filled to the store."""
        for layer in range(_STAGED_LAYERS):
            self._start_fetch(layer)
        try:
            yield
        finally:
            # No fetch may still be writing to pages that a failed request gives back.
            for layer in list(self._fetches):
                self.before_attention(layer)
        for request in self._requests:
            self._store_full_blocks(request)

    def before_attention(self, layer: int) -> None:
        """Waits until the layer's stored blocks are in the staging pages."""
        for request, wait in zip(self._requests, self._fetches.pop(layer), strict=True):
            with self._noting_errors(request):
                wait()

    def after_attention(self, layer: int, retrieved_blocks: Callable[[int, int], Blocks]) -> None:
        """Copies out the blocks that a refresh keeps, and then reuses the staging pages for a later layer."""
        for request in self._requests:
            if request.selection.retrieval:
                kept = request.selection.blocks_to_keep(retrieved_blocks(request.segment_index, layer))
                targets = request.kv.kept[: kept.shape[1]]
                self._mover.gather(layer, targets, request.source_layers[layer, 0, kept], request.table[layer, 0, kept])
        self._start_fetch(layer + _STAGED_LAYERS)

    def _start_fetch(self, layer: int) -> None:
        if layer < self._pool.num_layers:
            self._fetches[layer] = [self._fetch(request, layer) for request in self._requests]

    def _fetch(self, request: StreamedRequest, layer: int) -> Callable[[], None]:
        stored = slice(request.kv.num_stored)
        return self._mover.fetch(
            [self._pool.offset(page, layer) for page in request.kv.pages[stored]],
            request.source_layers[layer, 0, stored].tolist(),
            request.table[layer, 0, stored].tolist(),
        )

    def _store_full_blocks(self, request: StreamedRequest) -> None:
        if request.request_id in self.errors:
            return
        kv = request.kv
        with self._noting_errors(request):
            while kv.num_stored < request.end // PAGE_TOKENS:
                self._mover.store(kv.page_in_memory(kv.num_stored), self._pool.offset(kv.pages[kv.num_stored], 0))
                kv.num_stored += 1

    @contextmanager
    def _noting_errors(self, request: StreamedRequest) -> Iterator[None]:
        try:
            yield
        except FileError as error:
            self.errors[request.request_id] = str(error)
