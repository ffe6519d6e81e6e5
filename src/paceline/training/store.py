"""Keeps the target's recorded hidden states on disk."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.training.tensor_files import open_tensors, write_tensors

_SHARD_BYTES = 64 * 2**20


class Recording(NamedTuple):
    """The tokens and hidden states of one example, before they are written."""

    example_id: int  # the example's index in the run's stream of examples
    first_trained: int  # as in `Example`
    tokens: Tensor  # [length]
    # [length, width] in bfloat16. A row holds the auxiliary hidden states, then the output of the target's last layer.
    hidden_states: Tensor


@dataclass(frozen=True, slots=True, kw_only=True)
class Document:
    """The index entry of a recording that has been written: `length` rows of `shard`, from `offset` on."""

    shard: Path
    offset: int
    example_id: int
    first_trained: int
    length: int


class HiddenStateStore:
    """A folder of safetensors shards, each of which is written atomically. Only their index stays in memory.

    The stored format calls hidden states "features", in the names of both the files and the tensors.
    """

    def __init__(self, folder: Path) -> None:
        self.documents: list[Document] = []
        self._folder = folder
        self._next_shard = 0
        self._unwritten: list[Recording] = []
        shards = sorted(folder.glob("features-*.safetensors"))
        for shard in shards:
            self._index_shard(shard)
        # Both totals include the recordings that are not yet written.
        self.num_bytes = sum(shard.stat().st_size for shard in shards)
        self.num_tokens = sum(document.length for document in self.documents)

    def add(self, recording: Recording) -> bool:
        """Buffers a recording. Returns True if it filled a shard, in which case the shard has been written."""
        self._unwritten.append(recording)
        self.num_tokens += len(recording.tokens)
        self.num_bytes += recording.hidden_states.nbytes
        is_full = sum(buffered.hidden_states.nbytes for buffered in self._unwritten) >= _SHARD_BYTES
        if is_full:
            self.flush()
        return is_full

    def flush(self) -> None:
        """Writes the buffered recordings, if there are any, as a new shard."""
        recordings = self._unwritten
        if not recordings:
            return
        shard = self._folder / f"features-{self._next_shard:06}.safetensors"
        tensors = {
            "tokens": torch.cat([recording.tokens for recording in recordings]).int(),
            "features": torch.cat([recording.hidden_states for recording in recordings]),
        }
        index = [(recording.example_id, recording.first_trained, len(recording.tokens)) for recording in recordings]
        write_tensors(shard, tensors, {"documents": json.dumps(index)})
        self._unwritten = []
        self._index_shard(shard)

    def read_tokens(self, document: Document, max_rows: int | None = None) -> Tensor:
        return self._read(document, "tokens", max_rows)

    def read_hidden_states(self, document: Document, max_rows: int | None = None) -> Tensor:
        return self._read(document, "features", max_rows)

    def _read(self, document: Document, tensor_name: str, max_rows: int | None) -> Tensor:
        length = document.length if max_rows is None else min(max_rows, document.length)
        with open_tensors(document.shard) as file:
            rows: Tensor = file.get_slice(tensor_name)[document.offset : document.offset + length]
            return rows.clone()

    def _index_shard(self, shard: Path) -> None:
        offset = 0
        with open_tensors(shard) as file:
            for example_id, first_trained, length in json.loads(file.metadata()["documents"]):
                document = Document(
                    shard=shard, offset=offset, example_id=example_id, first_trained=first_trained, length=length
                )
                self.documents.append(document)
                offset += length
            self._next_shard = int(shard.stem.removeprefix("features-")) + 1
