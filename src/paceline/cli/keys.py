"""paceline draft-keys"""

from pathlib import Path
from typing import Annotated

import typer


def draft_keys(folder: Annotated[Path, typer.Argument(help="Where to write the two files.")]) -> None:
    """Make the keys that protect remote drafting."""
    from paceline.spec_decode.remote.keys import write_keys

    drafter, target = write_keys(folder)
    print(f"Give every drafter --draft-key {drafter}\nGive every target --draft-key {target}")
