"""Reads long documents with questions and reference answers, truncates them, and plants facts in them."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from paceline.errors import FileError
from paceline.loader.tokenizer import Tokenizer
from paceline.utils.textfiles import read_json_lines

_PLACES = (
    *("boiler room", "bicycle shed", "north gate", "archive", "roof garden", "loading dock", "wine cellar", "pharmacy"),
    *("print shop", "boathouse", "observatory", "greenhouse", "mail room", "bell tower", "laundry", "workshop"),
)
_LAYOUTS = "QMSum's layout, or LongBench's with context, input and answers"


@dataclass(frozen=True)
class Question:
    text: str
    references: tuple[str, ...]  # the reference answers
    last_line: int = 0  # the last line of the document that the answer depends on, if the data set says


@dataclass(frozen=True)
class Document:
    lines: list[str]
    questions: list[Question]
    cuts_middle: bool  # truncation removes the middle, as in LongBench, and not the end

    def truncated(self, tokenizer: Tokenizer, max_tokens: int) -> "Document":
        """Returns the document cut to `max_tokens`, without the questions that are known to need the removed part."""
        if self.cuts_middle:
            ids = tokenizer.encode("\n".join(self.lines), add_special_tokens=False)
            kept = ids if len(ids) <= max_tokens else ids[: max_tokens // 2] + ids[max_tokens // 2 - max_tokens :]
            lines = tokenizer.decode(kept, skip_special_tokens=True).split("\n")
            return Document(lines, self.questions, cuts_middle=True)
        lengths = (len(tokenizer.encode(line + "\n", add_special_tokens=False)) for line in self.lines)
        num_lines = sum(total <= max_tokens for total in accumulate(lengths))
        questions = [question for question in self.questions if question.last_line < num_lines]
        return Document(self.lines[:num_lines], questions, cuts_middle=False)

    def with_facts(self, count: int, rng: random.Random) -> tuple[str, list[Question]]:
        """Returns the text with `count` access codes planted at evenly spaced depths, and a question about each."""
        text = "\n".join(self.lines)
        facts = []
        # The deepest fact is inserted first, so that no insertion moves the positions still to come.
        depths = [int(len(text) * (index + 0.5) / count) for index in reversed(range(count))]
        for depth, place in zip(depths, rng.sample(_PLACES, count), strict=True):
            code = str(rng.randrange(10_000, 100_000))
            sentence_end = max(text.rfind(end, 0, depth) for end in ".\n")
            position = sentence_end + 1 if sentence_end >= 0 else depth
            text = f"{text[:position]} The access code for the {place} is {code}. {text[position:]}"
            facts.append(Question(f"What is the access code for the {place}?", (code,)))
        return text, facts[::-1]


def read_documents(path: Path) -> list[Document]:
    """A bad line stops the benchmark, since skipping it would change what is measured."""
    documents = []
    for line in read_json_lines(path):
        try:
            parse = _parse_qmsum if "meeting_transcripts" in line.fields else _parse_longbench
            documents.append(parse(line.fields))
        except (LookupError, TypeError, ValueError) as error:
            raise FileError(f"line {line.number} of {path}: {line.error or f'is not in {_LAYOUTS}'}") from error
    if not documents:
        raise FileError(f"{path} has no documents; give a JSONL file in {_LAYOUTS}")
    return documents


def _parse_qmsum(fields: dict[str, Any]) -> Document:
    lines = [
        f"{_checked_text(turn['speaker'])}: {_checked_text(turn['content'])}" for turn in fields["meeting_transcripts"]
    ]
    questions = [
        Question(_checked_text(query["query"]), (_checked_text(query["answer"]),))
        for query in fields["general_query_list"]
    ]
    for query in fields.get("specific_query_list") or ():
        last_line = max((int(end) for _, end in query["relevant_text_span"]), default=0)
        questions.append(Question(_checked_text(query["query"]), (_checked_text(query["answer"]),), last_line))
    return Document(lines, questions, cuts_middle=False)


def _parse_longbench(fields: dict[str, Any]) -> Document:
    answers = [fields["answers"]] if isinstance(fields["answers"], str) else fields["answers"]
    question = Question(
        _checked_text(fields.get("input") or "Summarize the text above."), tuple(map(_checked_text, answers))
    )
    if not question.references:
        raise ValueError("no answers")
    return Document(_checked_text(fields["context"]).split("\n"), [question], cuts_middle=True)


def _checked_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value
