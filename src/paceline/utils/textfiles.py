"""Reads users' text, JSON and JSONL files, and writes files so that a crash never leaves half of one."""

import codecs
import glob
import io
import json
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import psutil

from paceline.errors import FileError

_OPEN_FILES = Path("/proc/self/fd")
# Bytes that make no character are decoded as NUL, which text never has. Readers can then tell which line is damaged.
_UNDECODABLE = "\0"
_MARK_UNDECODABLE = "paceline-mark-undecodable"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (_UNDECODABLE, cast(UnicodeDecodeError, error).end))


@dataclass(frozen=True)
class JsonLine:
    """One line of a JSONL file. If the line is not a JSON object, `error` says why and `fields` is empty."""

    number: int  # counted from 1
    fields: dict[str, Any]
    error: str | None = None


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Reads a file as `decode_text` does, and refuses one that is larger than `max_bytes`."""
    data = _read_bytes(path, -1 if max_bytes is None else max_bytes + 1)
    if max_bytes is not None and len(data) > max_bytes:
        raise FileError(f"{path} is larger than {max_bytes:,} bytes; check the path")
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with every line end as "\\n". An error names `source` and the damaged line."""
    text = _decode(data)
    if _UNDECODABLE in text:
        line = text.count("\n", 0, text.index(_UNDECODABLE)) + 1
        raise FileError(f"line {line} of {source} is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8")
    # Without a mark, UTF-16 that begins with a character such as U+4E00 is decoded in the wrong byte order.
    # The result is valid Unicode, but has no space or line end.
    is_unmarked_utf16 = json.detect_encoding(data) in ("utf-16-le", "utf-16-be")
    if is_unmarked_utf16 and not (text.isascii() or " " in text or "\n" in text):
        raise FileError(f"{source} seems to be UTF-16 without a byte-order mark; save it as UTF-8")
    return text


def read_json_lines(path: Path) -> Iterator[JsonLine]:
    """Yields each line that is not blank. A line that is not a JSON object carries an error, and affects no other."""
    with _reading(path) as file:
        lines = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), _MARK_UNDECODABLE)
        for number, raw in enumerate(lines, 1):
            # Files that were joined together have a byte-order mark at the start of each part.
            if line := raw.lstrip("\ufeff").strip():
                yield _parse_line(number, line)


def read_json_object(path: Path, kind: str, remedy: str, *, version: int, max_bytes: int) -> dict[str, Any]:
    """Reads a JSON file that Paceline wrote, in a format version up to `version`.

    The error for any other file says that it is not `kind`, such as "a key file", and ends with `remedy`.
    """
    data = _read_bytes(path, max_bytes + 1)
    parsed = _parse_line(1, _decode(data)) if len(data) <= max_bytes else None
    if parsed is None or type(file_version := parsed.fields.get("version")) is not int or file_version < 1:
        raise FileError(f"{path} is not {kind}, or is damaged; {remedy}")
    check_version(path, file_version, version)
    return parsed.fields


def check_version(path: Path, file_version: int, max_version: int) -> None:
    """Refuses a file whose format is newer than this release understands."""
    if file_version > max_version:
        raise FileError(f"{path} has format version {file_version}, from a later release; upgrade Paceline")


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    """Writes a text or its parts. Where the system allows, a kill in the middle leaves no temporary file."""
    parts = [text] if isinstance(text, str) else text
    if (descriptor := _open_unnamed(path.resolve().parent)) is None:
        with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            file.writelines(parts)
        return
    with _writing(path), os.fdopen(descriptor, "w", encoding="utf-8") as file:
        if path.exists():
            os.fchmod(descriptor, stat.S_IMODE(path.stat().st_mode))
        file.writelines(parts)
        file.flush()
        os.fsync(descriptor)
        with _temporary_name(path) as temporary:
            # Only with a descriptor does Python call linkat, which can follow this link. The path is absolute.
            os.link(_OPEN_FILES / str(descriptor), temporary, src_dir_fd=descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields an empty temporary file. Once the caller has written it, it is synced to disk and replaces `path`."""
    with _writing(path), _temporary_name(path) as temporary:
        temporary.touch()
        if path.exists():
            shutil.copymode(path, temporary)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())


@contextmanager
def _temporary_name(path: Path) -> Iterator[Path]:
    """Yields an unused name. The file that the caller gives it replaces `path`, unless the caller fails."""
    path = path.resolve()
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):  # of a process that was killed
        writer = leftover.name[len(path.name) + 2 : -len(".tmp")]
        if re.fullmatch(r"[0-9]{1,9}", writer) and (int(writer) == os.getpid() or not psutil.pid_exists(int(writer))):
            with suppress(OSError):
                leftover.unlink()
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _open_unnamed(folder: Path) -> int | None:
    """Returns a file that has no name yet, or None if the system or the folder's file system has no such files."""
    if hasattr(os, "O_TMPFILE") and _OPEN_FILES.is_dir():
        with suppress(OSError):
            return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    return None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error


def check_writable(path: Path) -> None:
    """Refuses an output path that cannot be written, so that a command fails before its work and not after it."""
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file; give a file's name")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is missing or read-only")


def _parse_line(number: int, line: str) -> JsonLine:
    if _UNDECODABLE in line:
        return JsonLine(number, {}, "not UTF-8 or UTF-16 text; save the file as UTF-8")
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        return JsonLine(number, {}, f"not valid JSON ({error.msg}: column {error.colno}); put one object on each line")
    except (RecursionError, ValueError):
        return JsonLine(number, {}, "the JSON is nested too deeply or has too long a number")
    if not isinstance(value, dict):
        return JsonLine(number, {}, "not a JSON object; put one object on each line")
    return JsonLine(number, value)


def _read_bytes(path: Path, size: int) -> bytes:
    with _reading(path) as file:
        return file.read(size)


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; check the path") from error


def _decode(data: bytes) -> str:
    """The encoding is told by a byte-order mark, or else by the zero bytes of the first character."""
    text = data.decode(json.detect_encoding(data), _MARK_UNDECODABLE)
    return text.replace("\r\n", "\n").replace("\r", "\n")
