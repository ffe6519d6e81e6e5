"""The CURVE keys that encrypt remote drafting, and the files that hold them."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from paceline.errors import FileError
from paceline.utils.textfiles import read_json_object

FORMAT_VERSION = 1
_FILE_NAMES = ("drafter.key", "target.key")
_REMEDY = "make new keys with `paceline draft-keys`"


@dataclass(frozen=True)
class Keys:
    """The keys that one side needs, in Z85 encoding."""

    secret: bytes = field(repr=False)
    peer: bytes  # The other side's public key, which the file calls `peer_public_key`.

    @property
    def public(self) -> bytes:
        return zmq.curve_public(self.secret)


class KeyPair(NamedTuple):
    """Matching keys for the two sides."""

    drafter: Keys
    target: Keys


def new_keys() -> KeyPair:
    drafter_public, drafter_secret = zmq.curve_keypair()
    target_public, target_secret = zmq.curve_keypair()
    return KeyPair(Keys(drafter_secret, target_public), Keys(target_secret, drafter_public))


def read_keys(file: str | None) -> Keys | None:
    if file is None:
        return None
    fields = read_json_object(Path(file), "a key file", _REMEDY, version=FORMAT_VERSION, max_bytes=2**16)
    return Keys(*(_checked_key(Path(file), name, fields.get(name)) for name in ("secret_key", "peer_public_key")))


def write_keys(folder: Path) -> list[Path]:
    """Writes a new key file for each side, readable only by its owner. Never overwrites a file."""
    paths = [folder / name for name in _FILE_NAMES]
    if existing := [path for path in paths if os.path.lexists(path)]:
        raise FileError(f"{existing[0]} exists, and servers may depend on it; choose another folder")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, keys in zip(paths, new_keys(), strict=True):
            fields = {
                "version": FORMAT_VERSION,
                "secret_key": keys.secret.decode(),
                "peer_public_key": keys.peer.decode(),
            }
            with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(json.dumps(fields, indent=2) + "\n")
    except OSError as error:
        raise FileError(f"cannot write keys in {folder}: {error.strerror}") from error
    return paths


def _checked_key(path: Path, name: str, value: object) -> bytes:
    try:
        if isinstance(value, str) and len(z85.decode(value)) == 32:
            return value.encode()
    except Exception:  # The Z85 decoder raises several types of exception for invalid input.
        pass
    raise FileError(f"{path} has no valid {name}; {_REMEDY}")
