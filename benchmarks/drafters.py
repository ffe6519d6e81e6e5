"""Measures what translating between tokenizers costs, and what lookup in earlier requests gains.

python -m benchmarks.drafters MODEL frankenstein.txt spec_bench.jsonl --options '{"quantization": "int8"}'
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.timed_steps import timed_steps
from paceline import SamplingParams
from paceline.bench.timing import Decoded
from paceline.build import Runtime, assemble, build
from paceline.config import EngineOptions
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.translating import TranslatingDrafter
from paceline.utils.alternation import alternate

_PARAMS = SamplingParams(max_tokens=48, temperature=0)
_REWORDING = "A colleague asked me this, and I would like your answer. "


def translation_share(runtime: Runtime, prompt: Sequence[int]) -> float:
    """The time in the translating drafter, less that in the draft model's own, as a share of all decoding."""
    seconds: Counter[type] = Counter()

    def timed(owner: type, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = method(*arguments, **keywords)
            seconds[owner] += time.perf_counter() - started
            return result

        return call

    steps: list[Decoded] = []
    with ExitStack() as stack:
        next(run := timed_steps(runtime, prompt, _PARAMS, steps))
        for owner, name in (TranslatingDrafter, "draft"), (ModelDrafter, "grow"), (ModelDrafter, "truncate"):
            stack.enter_context(mock.patch.object(owner, name, timed(owner, getattr(owner, name))))
        list(run)
    return (seconds[TranslatingDrafter] - seconds[ModelDrafter]) / Decoded.total(steps).seconds


def history_gain(usual: Runtime, with_history: Runtime, questions: Sequence[str]) -> float:
    steps: dict[bool, list[Decoded]] = {False: [], True: []}
    for question in questions:
        prompt = usual.input_processor.encode_chat([{"role": "user", "content": question}], {"enable_thinking": False})
        runs = {has: timed_steps(with_history if has else usual, prompt, _PARAMS, own) for has, own in steps.items()}
        list(alternate(runs))
    return Decoded.total(steps[True]).rate / Decoded.total(steps[False]).rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("questions", type=Path, help="in Spec-Bench's layout")
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 16000])
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()
    options = EngineOptions(quiet=True, **arguments.options)
    with closing(build(arguments.model, options)) as runtime:
        tokens = runtime.input_processor.tokenizer.encode(arguments.text.read_text())
        for context in arguments.contexts:
            print(f"Translating at {context:,} tokens: {translation_share(runtime, tokens[:context]):.1%} of a round")
        with_history = assemble(runtime.loaded, replace(options, draft=("auto", "history")))
        questions = [json.loads(line)["turns"][0] for line in arguments.questions.read_text().splitlines()][:40:5]
        print(f"History on unrelated questions: {history_gain(runtime, with_history, questions):.2f} times")
        reworded = [_REWORDING + question for question in questions]
        print(f"History on those questions, reworded: {history_gain(runtime, with_history, reworded):.2f} times")


if __name__ == "__main__":
    main()
