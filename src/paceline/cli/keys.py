"""The `paceline draft-keys` command."""

from pathlib import Path
from typing import Annotated

import typer


def draft_keys(
    folder: Annotated[Path, typer.Argument(help="Folder in which to write drafter.key and target.key.")],
) -> None:
    """Create the keys that encrypt remote drafting.

    Give one file to the drafters and the other to the targets, each with --draft-key.
    """
    from paceline.spec_decode.remote.keys import write_keys

    drafter_key_file, target_key_file = write_keys(folder)
    print(f"Give every drafter --draft-key {drafter_key_file}\nGive every target --draft-key {target_key_file}")
