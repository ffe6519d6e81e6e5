"""paceline generate --input: a JSONL file of prompts. A bad line gets an error of its own and spoils no other."""

from __future__ import annotations

import hashlib
import json
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.results_file import ResultsFile
from paceline.cli.terminal import one_line
from paceline.config import EngineOptions
from paceline.errors import FileError, OptionError, PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_known, refuse
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import JsonLine, read_json_lines

if TYPE_CHECKING:
    from paceline.build import Runtime
    from paceline.engine.input_processor import InputProcessor
    from paceline.engine.request import Request
    from paceline.engine.results import Completion, Result

_PASSED_ON = ("id", "metadata")
_SETTINGS = [setting.name for setting in fields(SamplingParams)]


def run_batch(
    model: str, options: EngineOptions, params: SamplingParams, *, raw: bool, input_file: Path, output_file: Path | None
) -> int:
    """Returns the exit status."""
    lines = list(read_json_lines(input_file))
    if not lines:
        raise FileError(f'{input_file} has no prompts; put an object such as {{"prompt": "Hello"}} on each line')
    # Only settings that were given count, so that a later release's new ones leave the keys as they are.
    given = {name: value for name, value in vars(params).items() if value != getattr(SamplingParams, name)}
    results = ResultsFile(output_file, {line.number: _key([model, raw, given, line.fields]) for line in lines})
    batch = _Batch(input_file, results, Reporter(options.quiet))
    todo = [line for line in lines if line.number not in results]
    if len(todo) < len(lines):
        batch.reporter.notice(f"Resuming: {len(lines) - len(todo)} of {len(lines)} prompts are already answered")
    if todo:
        from paceline.build import build

        try:
            batch.run(build(model, options), todo, params, raw=raw)
        except KeyboardInterrupt:
            if output_file is not None:
                batch.reporter.notice(f"Interrupted. {output_file} keeps what was finished; run this again to resume")
            raise
    results.rewrite_in_order()
    return 1 if batch.failures else 0


class _Batch:
    def __init__(self, source: Path, results: ResultsFile, reporter: Reporter) -> None:
        self.reporter = reporter
        self.failures = 0
        self._source = source
        self._results = results

    def run(self, runtime: Runtime, lines: list[JsonLine], params: SamplingParams, *, raw: bool) -> None:
        good: list[JsonLine] = []
        requests: list[list[Request]] = []
        for line in lines:
            try:
                requests.append(_request(line, runtime.input_processor, params, raw=raw))
                good.append(line)
            except PacelineError as error:
                self._fail(line, error)

        started, tokens, answered = time.perf_counter(), 0, 0
        with (
            self.reporter.task("Generating", len(good)) as advance,
            closing(runtime.sync_engine.complete(requests)) as outcomes,
        ):
            for index, outcome in outcomes:
                if isinstance(outcome, PacelineError):
                    self._fail(good[index], outcome)
                else:
                    self._record(good[index], _result_fields(outcome))
                    tokens += sum(len(choice.token_ids) for choice in outcome.outputs)
                    answered += 1
                advance(1)
        rate = tokens / (time.perf_counter() - started)
        self.reporter.notice(f"{answered} answered, {self.failures} failed, {tokens} tokens, {rate:.1f} tokens/s")

    def _fail(self, line: JsonLine, error: PacelineError) -> None:
        self.failures += 1
        print(one_line(f"error: line {line.number} of {self._source}: {error}"), file=sys.stderr)
        self._record(line, {"error": str(error)})

    def _record(self, line: JsonLine, outcome: Mapping[str, Any]) -> None:
        self._results.add(
            line.number, {**{name: line.fields[name] for name in _PASSED_ON if name in line.fields}, **outcome}
        )


def _key(request: object) -> str:
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


def _request(line: JsonLine, input_processor: InputProcessor, params: SamplingParams, *, raw: bool) -> list[Request]:
    if line.error:
        raise FileError(line.error)
    given = {name: value for name, value in line.fields.items() if value is not None}
    check_known(given, ["prompt", "messages", *_PASSED_ON, *_SETTINGS], "field")
    if ("prompt" in given) == ("messages" in given):
        raise OptionError('give either "prompt" or "messages"')
    params = replace(params, **{name: given[name] for name in _SETTINGS if name in given})
    prompt = input_processor.encode_chat(given["messages"]) if "messages" in given else given["prompt"]
    if not isinstance(prompt, str | list) or not prompt:
        refuse("prompt", prompt, "some text or a list of token ids")
    if isinstance(prompt, str) and not raw:
        prompt = input_processor.encode_chat([{"role": "user", "content": prompt}])
    return input_processor.create_requests(prompt, params)


def _result_fields(result: Result) -> dict[str, Any]:
    record = {**_completion_fields(result), "prompt_tokens": len(result.prompt_token_ids)}
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = [entry and asdict(entry) for entry in result.prompt_logprobs]
    if len(result.outputs) > 1:
        record["outputs"] = [_completion_fields(choice) for choice in result.outputs]
    return record


def _completion_fields(completion: Completion) -> dict[str, Any]:
    record: dict[str, Any] = {
        "text": completion.text,
        "finish_reason": completion.finish_reason,
        "token_ids": completion.token_ids,
    }
    if completion.partial_verification:
        from paceline.engine.outputs import partial_figures

        record["partial_verification"] = partial_figures(completion.partial_verification)
    if completion.logprobs is not None:
        record["logprobs"] = [asdict(entry) for entry in completion.logprobs]
    return record
