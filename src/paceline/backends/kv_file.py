"""The file that holds offloaded KV."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from paceline.errors import FileError
from paceline.utils.resources import format_bytes


class KvFile:
    """The KvStore of the host back ends.

    The file has no name, so no other user can open it, and it is deleted however the process ends.
    """

    def __init__(self, folder: Path) -> None:
        self.size = 0
        self._folder = folder
        with self._errors("create"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._close = weakref.finalize(self, self._file.close)

    def close(self) -> None:
        self._close()

    def grow(self, size: int) -> None:
        """Allocates the disk space at once, so that a full disk fails a request before its prefill."""
        if size > self.size:
            with self._errors(f"find {format_bytes(size - self.size)} more for"):
                try:
                    os.posix_fallocate(self._file.fileno(), self.size, size - self.size)
                except OSError:
                    self._file.truncate(self.size)
                    raise
            self.size = size

    def shrink(self, size: int) -> None:
        if size < self.size and self._close.alive:
            with self._errors("shrink"):
                self._file.truncate(size)
            self.size = size

    def read_ahead(self, offsets: Sequence[int], size: int) -> None:
        """Gives the disk all these reads at once. One after another, each would wait out the disk's latency."""
        with self._errors("read"):
            for offset in offsets:
                os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def read(self, offset: int, target: memoryview) -> None:
        with self._errors("read"):
            if os.preadv(self._file.fileno(), [target], offset) < target.nbytes:
                raise OSError(0, "it was cut short")

    def write(self, offset: int, source: memoryview) -> None:
        rest = source.cast("B")
        with self._errors("write"):
            while rest:
                written = os.pwrite(self._file.fileno(), rest, offset)
                rest = rest[written:]
                offset += written

    @contextmanager
    def _errors(self, action: str) -> Iterator[None]:
        """Turns an OSError into a FileError that names the action and the folder."""
        try:
            yield
        except OSError as error:
            raise FileError(
                f"cannot {action} the offloaded KV cache in {self._folder}: {error.strerror}; "
                "free some space there, or give kv_offload another folder"
            ) from error
