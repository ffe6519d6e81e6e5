"""The one reader of users' text and JSONL files, and a writer that never leaves half a file."""

import codecs
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import FileError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODABLE = re.compile("[\x00\ud800-\udfff]")


@dataclass(frozen=True)
class JsonLine:
    number: int
    fields: dict[str, Any]
    error: str | None = None


def read_text(path: Path, most_bytes: int | None = None) -> str:
    data = _read_bytes(path, -1 if most_bytes is None else most_bytes + 1)
    if most_bytes is not None and len(data) > most_bytes:
        raise FileError(f"{path} is larger than {most_bytes:,} bytes; check the path")
    return decode_text(data, str(path))


def decode_text(data: bytes, source: str) -> str:
    text = _decode_leniently(data)
    if bad := _UNDECODABLE.search(text):
        line = text.count("\n", 0, bad.start()) + 1
        raise FileError(f"line {line} of {source} is not UTF-8 or UTF-16 text; save it as UTF-8")
    return text


def read_json_lines(path: Path) -> Iterator[JsonLine]:
    """Skips blank lines. A line that is not a JSON object comes back with an error, and spoils no other."""
    for number, raw in enumerate(_decode_leniently(_read_bytes(path)).split("\n"), 1):
        # Files that were joined together have a mark at the start of each part.
        if line := raw.lstrip("\ufeff").strip():
            yield _parse_line(number, line)


def read_json_object(path: Path, kind: str, remedy: str, *, version: int, most_bytes: int) -> dict[str, Any]:
    """A file of ours whose format is at most `version`."""
    data = _read_bytes(path, most_bytes + 1)
    parsed = _parse_line(1, _decode_leniently(data)) if len(data) <= most_bytes else None
    if parsed is None or type(found := parsed.fields.get("version")) is not int or found < 1:
        raise FileError(f"{path} is not {kind}, or is damaged; {remedy}")
    check_version(path, found, version)
    return parsed.fields


def check_version(path: Path, found: int, latest: int) -> None:
    if found > latest:
        raise FileError(f"{path} has format version {found}, from a later release; upgrade Paceline")


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file that takes the place of `path` once it is written and on the disk."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.touch()
        if path.exists():
            shutil.copymode(path, temporary)
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if temporary.exists():
            temporary.unlink()


def check_writable(path: Path) -> None:
    """For refusing an output path before the work rather than after it."""
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write {path}: it is not a regular file; give a file's name")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is missing or read-only")


def _parse_line(number: int, line: str) -> JsonLine:
    if _UNDECODABLE.search(line):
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


def _read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}; check the path") from error


def _decode_leniently(data: bytes) -> str:
    """Bytes that make no character become lone surrogates, so that the caller can tell which line they spoil."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _guess_unmarked(data)
    if encoding == "utf-8-sig":
        text = data.decode(encoding, "surrogateescape")
    else:
        decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
        try:
            text = decoder.decode(data) + ("\udcff" if decoder.getstate()[0] else "")
        except UnicodeDecodeError:
            text = "\udcff"
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _guess_unmarked(data: bytes) -> str:
    """UTF-8 text has no zero bytes; UTF-16 has one beside every ASCII character."""
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if abs(even - odd) * 16 <= len(data[:4096]):
        return "utf-8-sig"
    return "utf-16-le" if odd > even else "utf-16-be"
