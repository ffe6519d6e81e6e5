"""Batch inference for `paceline generate --input`. A bad line gets an error result, and the other lines still run."""

from __future__ import annotations

import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, fields, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.cli.engine_record import engine_record
from paceline.cli.results_file import ResultsFile
from paceline.cli.spool import Spool
from paceline.cli.terminal import one_line
from paceline.config import EngineOptions
from paceline.errors import FileError, OptionError, PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import check_known, refuse
from paceline.utils.foreign_names import refuse_foreign
from paceline.utils.imports import import_quickly
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import JsonLine, read_json_lines, read_text

if TYPE_CHECKING:
    from paceline.build import Runtime
    from paceline.cli.openai_batch import HttpLines
    from paceline.engine.input_processor import InputProcessor
    from paceline.engine.outputs import RequestOutput
    from paceline.engine.request import Request
    from paceline.engine.request_spec import RequestSpec
    from paceline.engine.results import Completion, Result

    _Fields = Callable[[list[RequestOutput]], dict[str, Any]]  # gives a line's result from each choice's output

_COPIED_FIELDS = ("id", "metadata")
_CHAT_FIELDS = ("tools", "tool_choice", "response_format", "structured_outputs", "chat_template_kwargs")
_SAMPLING_FIELDS = [setting.name for setting in fields(SamplingParams)]


def run_batch(
    model: str, options: EngineOptions, params: SamplingParams, *, raw: bool, input_file: Path, output_file: Path | None
) -> int:
    """Runs the lines that have no result yet, and returns the exit status. The model is loaded only if needed."""
    # Only parameters that differ from their defaults are hashed, so a release that adds one does not change the keys.
    explicit_params = {name: value for name, value in vars(params).items() if value != getattr(SamplingParams, name)}
    with closing(Spool()) as spool:  # The input is read only once, since it may be a pipe.
        keys: dict[int, str] = {}
        offsets: dict[int, int] = {}
        for line in read_json_lines(input_file):
            if line.error and not keys and _is_json_array(input_file):
                raise FileError(
                    f"{input_file} is a JSON array; give JSONL, with one object on each line and no commas between"
                )
            keys[line.number] = _request_key([model, raw, explicit_params, line.fields])
            offsets[line.number] = spool.put([line.fields, line.error])
        if not keys:
            raise FileError(f'{input_file} has no prompts; put an object such as {{"prompt": "Hello"}} on each line')
        results = ResultsFile(output_file, keys, engine_record(model, options), spool)
        runner = _BatchRunner(input_file, results, Reporter(options.quiet))
        remaining = [number for number in keys if number not in results]
        if len(remaining) < len(keys):
            runner.reporter.notice(
                f"Resuming: {len(keys) - len(remaining)} of {len(keys)} prompts are already answered"
            )
        if remaining:
            import_quickly("paceline.build")
            from paceline.build import build

            lines = (JsonLine(number, *spool.get(offsets[number])) for number in remaining)
            try:
                with closing(build(model, options)) as runtime:
                    runner.run(runtime, lines, len(remaining), params, raw=raw)
            except KeyboardInterrupt:
                if output_file is not None:
                    runner.reporter.notice(
                        f"Interrupted. {output_file} keeps what was finished; run this again to resume"
                    )
                raise
        results.rewrite_in_order()
    return 1 if runner.num_failures else 0


class _BatchRunner:
    """Keeps the engine supplied with lines, and records each result or error as it finishes."""

    def __init__(self, input_file: Path, results: ResultsFile, reporter: Reporter) -> None:
        self.reporter = reporter
        self.num_failures = 0
        self._input_file = input_file
        self._results = results

    def run(
        self, runtime: Runtime, lines: Iterable[JsonLine], num_lines: int, params: SamplingParams, *, raw: bool
    ) -> None:
        # These are imported here, so that a batch with nothing left to do need not wait for them.
        from paceline.cli.openai_batch import HttpLines
        from paceline.engine.outputs import join_outputs

        http_lines = cache(partial(HttpLines, runtime.input_processor, runtime.loaded.checkpoints[0].name))
        jobs: dict[int, tuple[JsonLine, _Fields]] = {}
        job_indices = count()

        def prompts(advance: Callable[[int], object]) -> Iterator[list[Request]]:
            for line in lines:
                try:
                    specs, fields_of = _prepare(line, runtime.input_processor, http_lines, params, raw=raw)
                except PacelineError as error:
                    self._fail(line, error)
                    advance(1)
                else:
                    jobs[next(job_indices)] = line, fields_of
                    yield runtime.input_processor.requests_for(specs)

        started = time.perf_counter()
        num_tokens = 0
        num_answered = 0
        max_unfinished = 2 * runtime.engine.scheduler.max_num_seqs
        with (
            self.reporter.task("Generating", num_lines) as advance,
            closing(runtime.sync_engine.outputs_by_prompt(prompts(advance), max_unfinished)) as outcomes,
        ):
            for index, outcome in outcomes:
                line, fields_of = jobs.pop(index)
                if isinstance(outcome, PacelineError):
                    self._fail(line, outcome)
                else:
                    self._record(line, fields_of(choices := list(map(join_outputs, outcome))))
                    num_tokens += sum(len(choice.token_ids) for choice in choices)
                    num_answered += 1
                advance(1)
        rate = num_tokens / (time.perf_counter() - started)
        self.reporter.notice(
            f"{num_answered} answered, {self.num_failures} failed, {num_tokens} tokens, {rate:.1f} tokens/s"
        )

    def _fail(self, line: JsonLine, error: PacelineError) -> None:
        self.num_failures += 1
        print(one_line(f"error: line {line.number} of {self._input_file}: {error}"), file=sys.stderr)
        if _is_batch_request(line):
            from paceline.cli.openai_batch import batch_result

            self._record(line, batch_result(line.fields, error=str(error)))
        else:
            self._record(line, {"error": str(error)})

    def _record(self, line: JsonLine, outcome: Mapping[str, Any]) -> None:
        self._results.add(
            line.number, {**{name: line.fields[name] for name in _COPIED_FIELDS if name in line.fields}, **outcome}
        )


def _is_json_array(path: Path) -> bool:
    with suppress(FileError, ValueError, RecursionError):
        return path.is_file() and isinstance(json.loads(read_text(path)), list)
    return False


def _request_key(request: object) -> str:
    """Returns the hash by which a later run recognizes a result. It is stored, so it must never change."""
    return hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()[:16]


def _is_batch_request(line: JsonLine) -> bool:
    return {"custom_id", "body"} <= line.fields.keys()


def _prepare(
    line: JsonLine,
    input_processor: InputProcessor,
    http_lines: Callable[[], HttpLines],
    params: SamplingParams,
    *,
    raw: bool,
) -> tuple[list[RequestSpec], _Fields]:
    """Validates an input line, and creates its engine requests. The line's fields override `params`."""
    from paceline.engine.results import join_result

    if line.error:
        raise FileError(line.error)
    if _is_batch_request(line):
        return http_lines().batch_request(line.fields, params.lora)
    given = {name: value for name, value in line.fields.items() if value is not None}
    known = ["prompt", "messages", *_COPIED_FIELDS, *_SAMPLING_FIELDS, *_CHAT_FIELDS]
    refuse_foreign("setting", given, known)
    check_known(given, known, "field")
    if ("prompt" in given) == ("messages" in given):
        raise OptionError('give either "prompt" or "messages"')
    params = replace(params, **{name: given[name] for name in _SAMPLING_FIELDS if name in given})
    prompt = given.get("prompt")
    if "prompt" in given and not (prompt and isinstance(prompt, str | list)):
        refuse("prompt", prompt, "some text or a list of token ids")
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) and not raw else given.get("messages")
    chat_fields = {name: given[name] for name in _CHAT_FIELDS if name in given}
    message_fields: _Fields | None = None
    if chat_fields and messages is None:
        raise OptionError(f"{next(iter(chat_fields))} needs a chat; give messages, or leave out --raw")
    if chat_fields:
        specs, message_fields = http_lines().chat({"messages": messages, **chat_fields}, params)
    else:
        specs = input_processor.create_specs(
            [given["prompt"] if messages is None else input_processor.for_adapter(params.lora).encode_chat(messages)],
            params,
        )

    def fields_of(choices: list[RequestOutput]) -> dict[str, Any]:
        result = join_result(specs[0].prompt, [[choice] for choice in choices])
        return _result_fields(result) | (message_fields(choices) if message_fields else {})

    return specs, fields_of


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
        from paceline.kv_cache.partial.drift import partial_figures

        record["partial_verification"] = partial_figures(completion.partial_verification)
    if completion.logprobs is not None:
        record["logprobs"] = [asdict(entry) for entry in completion.logprobs]
    return record
