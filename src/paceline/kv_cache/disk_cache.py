"""The prefix cache on disk: a folder with one file for each page, which several processes may share.

An entry is written under a temporary name and then renamed, so a reader finds all of it or none. A checksum finds what
a crash or the disk has damaged. Entries are evicted in the order of their modification times, which a hit renews.
"""

import hashlib
import logging
import os
import secrets
import stat
import struct
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from paceline.errors import FileError

FORMAT_VERSION = 1
_HEADER = struct.Struct("<4sI16sI")  # the magic, the format version, the entry's name, and the CRC-32 of the rest
_MAGIC = b"PLKV"
_SUBFOLDER = "paceline-kv"  # Eviction deletes files, so it must never see the user's own.
_MAX_PENDING_BYTES = 2**29  # A disk that falls further behind than this loses entries, and delays no step.
_SCANS_PER_TURNOVER = 16  # The folder is listed each time that this part of its limit has been written.

logger = logging.getLogger("paceline")


class DiskCache:
    """Stores bytes by name. No fault of the disk after the start is an error: the entry is then missing."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder / _SUBFOLDER
        self._max_bytes = max_bytes
        self._room = 0  # what may still be written before the folder is listed again
        self._pending: set[bytes] = set()
        self._has_warned = False
        self._writer = ThreadPoolExecutor(1, "paceline-disk-cache")
        try:
            self._make_folder()
            tempfile.TemporaryFile(dir=self._folder).close()
            self._make_room(0)
        except OSError as error:
            raise FileError(
                f"cannot keep the prefix cache in {folder}: {error.strerror}; give prefix_cache_dir another folder"
            ) from error

    def read(self, name: bytes, size: int) -> memoryview | None:
        path, entry = self._folder / name.hex(), memoryview(bytearray(_HEADER.size + size))
        with suppress(OSError):
            with path.open("rb") as file:
                is_own = os.fstat(file.fileno()).st_uid == os.geteuid()  # Another user may have made the folder anew.
                is_whole = is_own and file.readinto(entry) == len(entry)
            data = entry[_HEADER.size :]
            if is_whole and entry[: _HEADER.size] == _header(name, data):
                return data
            path.unlink()
        return None

    def renew(self, name: bytes, used_ns: int) -> bool:
        """Sets the time at which an entry was last used. Returns False if there is no such entry."""
        with suppress(OSError):
            if name not in self._pending:
                os.utime(self._folder / name.hex(), ns=(used_ns, used_ns))
            return True
        return False

    def can_write(self, size: int) -> bool:
        return _HEADER.size + size <= self._max_bytes and len(self._pending) * size < _MAX_PENDING_BYTES

    def write(self, name: bytes, data: memoryview, used_ns: int) -> None:
        """Returns at once. The caller must leave `data` alone."""
        self._pending.add(name)
        self._writer.submit(self._write_now, name, data, used_ns)

    def flush(self) -> None:
        self._writer.submit(lambda: None).result()

    def _write_now(self, name: bytes, data: memoryview, used_ns: int) -> None:
        temporary = self._folder / f".{secrets.token_hex(8)}"
        try:
            self._make_folder()  # The user may delete it at any time.
            self._make_room(_HEADER.size + len(data))
            temporary.touch(0o600)
            with temporary.open("r+b") as file:
                file.writelines([_header(name, data), data])
            os.utime(temporary, ns=(used_ns, used_ns))
            temporary.replace(self._folder / name.hex())
        except OSError as error:
            with suppress(OSError):
                temporary.unlink()
            if not self._has_warned:
                logger.warning("cannot write the prefix cache in %s: %s", self._folder, error.strerror)
            self._has_warned = True
        finally:
            self._pending.discard(name)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if (status := self._folder.stat()).st_uid != os.geteuid():
            raise PermissionError(0, f"its {_SUBFOLDER} belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self._folder.chmod(0o700)

    def _make_room(self, size: int) -> None:
        """What a killed process left half written is evicted like any entry."""
        if size >= self._room:
            self._room = max(self._max_bytes // _SCANS_PER_TURNOVER, size)
            entries = []
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):  # another process has evicted it
                    entries.append(((status := path.stat()).st_mtime_ns, status.st_size, path))
            total = self._room
            for _, entry_size, path in sorted(entries, reverse=True):
                if (total := total + entry_size) > self._max_bytes:
                    path.unlink(missing_ok=True)
        self._room -= size


class PageMemory(Protocol):
    """The bytes of one pool's pages. Its methods may raise FileError."""

    @property
    def page_bytes(self) -> int: ...

    def read_page(self, page: int) -> memoryview:
        """Returns a copy."""

    def write_page(self, page: int, data: memoryview) -> None: ...


class DiskTier:
    """Connects one pool of pages to the disk cache."""

    def __init__(self, cache: DiskCache, key: bytes, memory: PageMemory) -> None:
        """`key` is a digest of everything but the tokens that the pages' bits depend on."""
        self._cache = cache
        self._key = key
        self._memory = memory

    def read(self, digest: bytes) -> memoryview | None:
        return self._cache.read(self._name(digest), self._memory.page_bytes)

    def install(self, page: int, data: memoryview) -> bool:
        with suppress(FileError):
            self._memory.write_page(page, data)
            return True
        return False

    def save(self, digest: bytes, page: int, used_ns: int, *, is_new: bool) -> None:
        """A page that had to be computed replaces any entry, since that may be damaged."""
        name = self._name(digest)
        if (is_new or not self._cache.renew(name, used_ns)) and self._cache.can_write(self._memory.page_bytes):
            with suppress(FileError):
                self._cache.write(name, self._memory.read_page(page), used_ns)

    def _name(self, digest: bytes) -> bytes:
        return hashlib.blake2b(digest, digest_size=16, key=self._key).digest()


def _header(name: bytes, data: memoryview) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, name, zlib.crc32(data))
