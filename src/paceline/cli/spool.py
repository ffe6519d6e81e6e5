"""A temporary file of JSON values, which keeps a large batch out of memory."""

import json
import os
import tempfile
from typing import Any

from paceline.errors import FileError


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)

    def put(self, value: object) -> int:
        """Returns the offset at which `get` finds the value."""
        try:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(value).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise FileError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR") from error
        return offset

    def get(self, offset: int) -> Any:
        self._file.seek(offset)
        return json.loads(self._file.readline())

    def close(self) -> None:
        self._file.raw.close()  # Closing the buffer would try again a write that has failed.
