"""The output file of a batch."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from paceline.cli.spool import Spool
from paceline.errors import FileError
from paceline.utils.textfiles import check_writable, read_json_lines, write_atomically

FORMAT_VERSION = 1
_RECORD_PREFIX = '{"version": '


class ResultsFile:
    """Stores one JSON line for each result. Lines are appended as they finish, so an interrupted run can resume.

    With no path, results go to standard output in the order in which they finish.
    """

    def __init__(self, path: Path | None, keys: Mapping[int, str], engine: Mapping[str, Any], spool: Spool) -> None:
        """`keys` maps each input line's number to its request's hash, so results are found even if lines have moved.

        `engine` has what else the results depend on.
        """
        self._engine = engine
        self._path = path
        self._keys = keys
        self._spool = spool
        self._records: dict[int, int] = {}  # by line, the offset in the spool
        self._appending = False
        if path is not None:
            check_writable(path)
            if path.exists():
                self._resume(path)

    def __contains__(self, line: int) -> bool:
        return line in self._records

    def add(self, line: int, fields: Mapping[str, Any]) -> None:
        record = {"version": FORMAT_VERSION, "line": line, **fields, "key": self._keys[line], "engine": self._engine}
        if self._path is None:
            print(_serialize(record), end="", flush=True)
            return
        if not self._appending:  # The rewrite drops old errors, and a line that a crash truncated.
            self.rewrite_in_order()
            self._appending = True
        self._records[line] = self._spool.put(record)
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_serialize(record))
        except OSError as error:
            raise FileError(f"cannot write {self._path}: {error.strerror}; run the command again to resume") from error

    def rewrite_in_order(self) -> None:
        if self._path is not None:
            records = (self._spool.get(self._records[line]) for line in sorted(self._records))
            write_atomically(self._path, map(_serialize, records))

    def _resume(self, path: Path) -> None:
        """Loads the successful results of an earlier run, and refuses a file that holds anything else."""
        lines_by_key: defaultdict[str, list[int]] = defaultdict(list)
        for line, key in self._keys.items():
            lines_by_key[key].append(line)
        for entry, following in pairwise(chain(read_json_lines(path), [None])):
            if entry is None or (entry.error and following is None and _ends_in_truncated_record(path)):
                break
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
            self._check_engine(record, f"line {entry.number} of {path}")
            line = record["line"] if record.get("line") in lines else lines[0]
            lines.remove(line)
            self._records[line] = self._spool.put({**record, "line": line})

    def _check_engine(self, record: Mapping[str, Any], place: str) -> None:
        """Releases up to e04683c did not record it, so their results are kept."""
        if isinstance(stored := record.get("engine"), dict) and stored != self._engine:
            changed = [name for name in {**stored, **self._engine} if stored.get(name) != self._engine.get(name)]
            names = ["model" if name == "model" else f"--{name.replace('_', '-')}" for name in changed]
            raise FileError(
                f"{place} is an answer with another {' and '.join(names)}; "
                "choose another --output, or delete what is outdated"
            )


def _serialize(record: Mapping[str, Any]) -> str:
    # The JSON is ASCII, so a record stays one line whatever encoding or line separators its reader assumes.
    return json.dumps(record) + "\n"


def _ends_in_truncated_record(path: Path) -> bool:
    with path.open("rb") as file:
        (tail,) = deque(file, maxlen=1)
    return not tail.endswith(b"\n") and _RECORD_PREFIX.encode().startswith(tail[: len(_RECORD_PREFIX)])
