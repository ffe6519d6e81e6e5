"""The settings of `paceline train-draft`. This module imports no torch, so that `--help` stays fast."""

from dataclasses import dataclass
from pathlib import Path

from paceline.utils.checks import check_number

DEFAULT_CONTEXT = 1024


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """One field for each flag, which docs/eagle.md describes. `start_from` is `--from`."""

    output: Path
    data: tuple[Path, ...] = ()
    start_from: str | None = None
    context: int | None = None
    draft_vocab_size: int | None = None
    depth: int = 3
    seed: int = 0
    max_minutes: float = 60.0
    data_tokens: int | None = None
    epochs: int = 6

    def __post_init__(self) -> None:
        check_number("--max-minutes", self.max_minutes, 0, 1e6, above=True)
