"""The output file of a batch."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.errors import FileError
from paceline.utils.textfiles import check_writable, read_json_lines, write_atomically

FORMAT_VERSION = 1
_RECORD_PREFIX = '{"version": '


class ResultsFile:
    """Stores one JSON line for each result. Lines are appended as they finish, so an interrupted run can resume.

    With no path, results go to standard output in the order in which they finish.
    """

    def __init__(self, path: Path | None, keys: Mapping[int, str]) -> None:
        """`keys` maps each input line's number to its request's hash, so results are found even if lines have moved."""
        self._path = path
        self._keys = keys
        self._records: dict[int, dict[str, Any]] = {}
        self._appending = False
        if path is not None:
            check_writable(path)
            if path.exists():
                self._resume(path)

    def __contains__(self, line: int) -> bool:
        return line in self._records

    def add(self, line: int, fields: Mapping[str, Any]) -> None:
        record = {"version": FORMAT_VERSION, "line": line, **fields, "key": self._keys[line]}
        if self._path is None:
            print(_serialize(record), end="", flush=True)
            return
        if not self._appending:  # The rewrite drops old errors, and a line that a crash truncated.
            self.rewrite_in_order()
            self._appending = True
        self._records[line] = record
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_serialize(record))
        except OSError as error:
            raise FileError(f"cannot write {self._path}: {error.strerror}; run the command again to resume") from error

    def rewrite_in_order(self) -> None:
        if self._path is not None:
            write_atomically(self._path, "".join(_serialize(self._records[line]) for line in sorted(self._records)))

    def _resume(self, path: Path) -> None:
        """Loads the successful results of an earlier run, and refuses a file that holds anything else."""
        lines_by_key: defaultdict[str, list[int]] = defaultdict(list)
        for line, key in self._keys.items():
            lines_by_key[key].append(line)
        stored = list(read_json_lines(path))
        if stored and stored[-1].error and _ends_in_truncated_record(path):
            stored.pop()
        for entry in stored:
            record = entry.fields
            if not isinstance(record.get("key"), str) or not isinstance(record.get("version"), int):
                raise FileError(f"line {entry.number} of {path} is not a Paceline result; choose another --output")
            if record["version"] > FORMAT_VERSION:
                raise FileError(f"{path} was written by a newer Paceline; upgrade, or choose another --output")
            if record.get("error"):
                continue
            if not (lines := lines_by_key[record["key"]]):
                raise FileError(
                    f"line {entry.number} of {path} answers another prompt, model or sampling setting; "
                    "choose another --output, or delete what is outdated"
                )
            line = record["line"] if record.get("line") in lines else lines[0]
            lines.remove(line)
            self._records[line] = {**record, "line": line}


def _serialize(record: Mapping[str, Any]) -> str:
    # The JSON is ASCII, so a record stays one line whatever encoding or line separators its reader assumes.
    return json.dumps(record) + "\n"


def _ends_in_truncated_record(path: Path) -> bool:
    tail = path.read_bytes().rpartition(b"\n")[2]
    return bool(tail) and _RECORD_PREFIX.encode().startswith(tail[: len(_RECORD_PREFIX)])
