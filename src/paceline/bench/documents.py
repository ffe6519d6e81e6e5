"""Long documents with questions and reference answers, cut to fit, and with facts planted in them."""

import random
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from paceline.errors import FileError
from paceline.loader.tokenizer import Tokenizer
from paceline.utils.textfiles import read_json_lines

PLACES = (
    *("boiler room", "bicycle shed", "north gate", "archive", "roof garden", "loading dock", "wine cellar", "pharmacy"),
    *("print shop", "boathouse", "observatory", "greenhouse", "mail room", "bell tower", "laundry", "workshop"),
)
_LAYOUTS = "QMSum's layout, or LongBench's with context, input and answers"


@dataclass(frozen=True)
class Question:
    text: str
    references: tuple[str, ...]
    last_line: int = 0  # of the document, that the answer needs


@dataclass(frozen=True)
class Document:
    lines: list[str]
    questions: list[Question]
    cuts_middle: bool  # as LongBench does; otherwise the end is cut

    def fitted(self, tokenizer: Tokenizer, tokens: int) -> "Document":
        """Leaves out the questions that are known to need what was cut."""
        if self.cuts_middle:
            ids = tokenizer.encode("\n".join(self.lines), add_special_tokens=False)
            kept = ids if len(ids) <= tokens else ids[: tokens // 2] + ids[tokens // 2 - tokens :]
            return Document(tokenizer.decode(kept, skip_special_tokens=True).split("\n"), self.questions, True)
        lengths = (len(tokenizer.encode(line + "\n", add_special_tokens=False)) for line in self.lines)
        count = sum(total <= tokens for total in accumulate(lengths))
        return Document(self.lines[:count], [one for one in self.questions if one.last_line < count], False)

    def with_facts(self, count: int, dice: random.Random) -> tuple[str, list[Question]]:
        """The text with an access code at each of `count` even depths, and a question about each."""
        text, facts = "\n".join(self.lines), []
        depths = [int(len(text) * (index + 0.5) / count) for index in reversed(range(count))]
        for depth, place in zip(depths, dice.sample(PLACES, count), strict=True):
            code = str(dice.randrange(10_000, 100_000))
            at = found + 1 if (found := max(text.rfind(end, 0, depth) for end in ".\n")) >= 0 else depth
            text = f"{text[:at]} The access code for the {place} is {code}. {text[at:]}"
            facts.append(Question(f"What is the access code for the {place}?", (code,)))
        return text, facts[::-1]


def read_documents(path: Path) -> list[Document]:
    """A bad line stops the benchmark, since skipping it would change what is measured."""
    documents = []
    for line in read_json_lines(path):
        try:
            documents.append(_meeting(line.fields) if "meeting_transcripts" in line.fields else _task(line.fields))
        except (LookupError, TypeError, ValueError) as error:
            raise FileError(f"line {line.number} of {path}: {line.error or f'is not in {_LAYOUTS}'}") from error
    if not documents:
        raise FileError(f"{path} has no documents; give a JSONL file in {_LAYOUTS}")
    return documents


def _meeting(fields: dict[str, Any]) -> Document:
    lines = [f"{_text(turn['speaker'])}: {_text(turn['content'])}" for turn in fields["meeting_transcripts"]]
    questions = [Question(_text(one["query"]), (_text(one["answer"]),)) for one in fields["general_query_list"]]
    for one in fields.get("specific_query_list") or ():
        last_line = max((int(end) for _, end in one["relevant_text_span"]), default=0)
        questions.append(Question(_text(one["query"]), (_text(one["answer"]),), last_line))
    return Document(lines, questions, cuts_middle=False)


def _task(fields: dict[str, Any]) -> Document:
    answers = [fields["answers"]] if isinstance(fields["answers"], str) else fields["answers"]
    question = Question(_text(fields.get("input") or "Summarize the text above."), tuple(map(_text, answers)))
    if not question.references:
        raise ValueError("no answers")
    return Document(_text(fields["context"]).split("\n"), [question], cuts_middle=True)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("not text")
    return value
