"""Runs a `paceline` command with the offload file kept out of the system's page cache, as when memory is short.

python -m benchmarks.cold_offload bench long MODEL frankenstein.txt --kv-offload /var/tmp/kv ...
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from paceline.cli.main import main
from paceline.kv_cache.offload import OffloadStream

_streaming = OffloadStream.streaming


@contextmanager
def _cold_streaming(stream: OffloadStream) -> Iterator[None]:
    """Dropping the file's pages is timed with the pass."""
    file = stream._pool.store._file.fileno()
    os.fdatasync(file)
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
    with _streaming(stream):
        yield


if __name__ == "__main__":
    with mock.patch.object(OffloadStream, "streaming", _cold_streaming):
        main()
