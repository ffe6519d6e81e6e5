"""Prompts for the benchmarks: a few built-in ones, or a file in Spec-Bench's format."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

from paceline.errors import FileError
from paceline.utils.textfiles import read_json_lines


@dataclass(frozen=True)
class Prompt:
    category: str
    text: str

    @property
    def messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self.text}]


WARM_UP = Prompt("warm-up", "Name three rivers and say where each one flows.")
BUILTIN_PROMPTS = (
    Prompt("story", "Write a story about a lighthouse keeper who finds a letter addressed to her from the future."),
    Prompt("explanation", "Explain how a heat pump can warm a house when the air outside is below freezing."),
    Prompt("code", "Write a Python class for a least-recently-used cache, with get and put methods and docstrings."),
    Prompt(
        "math",
        "A cyclist rides 18 km at 24 km/h, rests for 15 minutes, then rides 12 km at 16 km/h. "
        "What is her average speed for the whole trip? Work step by step.",
    ),
    Prompt(
        "editing",
        "Correct the grammar of this notice, and then list your changes:\n\nThe library will be close from Monday "
        "untill Thursday while the roof are repaired. Books that is due during this time can be return on Friday "
        "without no fine. The reading room on Mill Street stay open as usual, and it's staff will gladly helps you "
        "to renew a card, reserve a book or finding a quiet desk.",
    ),
)


def choose_prompts(dataset: Path | None, count: int | None, concurrency: int) -> list[Prompt]:
    """Takes prompts from the categories round-robin, repeating them if there are too few.

    `count` defaults to one prompt for each category, and is rounded up to a multiple of `concurrency`.
    """
    by_category: dict[str, list[Prompt]] = {}
    for prompt in BUILTIN_PROMPTS if dataset is None else _read_dataset(dataset):
        by_category.setdefault(prompt.category, []).append(prompt)
    interleaved = [prompt for group in itertools.zip_longest(*by_category.values()) for prompt in group if prompt]
    num_batches = math.ceil((count or len(by_category)) / concurrency)
    return list(itertools.islice(itertools.cycle(interleaved), num_batches * concurrency))


def _read_dataset(path: Path) -> list[Prompt]:
    """A bad line stops the benchmark, since skipping it would change what is measured."""
    prompts = []
    for line in read_json_lines(path):
        turns = line.fields.get("turns")
        category = line.fields.get("category") or "uncategorized"
        if not (isinstance(turns, list) and turns and isinstance(turns[0], str) and turns[0].strip()):
            problem = line.error or 'needs "turns", a list that begins with the text of the prompt'
            raise FileError(f"line {line.number} of {path}: {problem}")
        prompts.append(Prompt(str(category), turns[0]))
    if not prompts:
        raise FileError(f'{path} has no prompts; put {{"category": ..., "turns": [...]}} on each line')
    return prompts
