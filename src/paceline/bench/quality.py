"""Measures how partial verification changes the answers to questions about long documents."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any, NamedTuple

from paceline.bench.charts import Chart
from paceline.bench.documents import Document, Question
from paceline.bench.report import Report, percent
from paceline.bench.rouge import rouge_l
from paceline.build import Runtime, assemble
from paceline.config import EngineOptions
from paceline.engine.results import Result
from paceline.errors import OptionError, PacelineError
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.kv_cache.partial.full_view import RecheckView
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter

_FACT_ANSWER_TOKENS = 32
_NO_THINKING = {"enable_thinking": False}  # Otherwise a model that thinks would never reach so short an answer.


@dataclass(frozen=True)
class Setting:
    """One contender: a name for its row of the table, and how it generates."""

    name: str
    options: EngineOptions
    temperature: float


@dataclass(frozen=True)
class Sample:
    """How much of each document is used. The field names are JSON keys."""

    context: int  # each document is truncated to this many tokens
    questions: int  # the most summaries for each document
    facts: int  # planted in each document
    max_tokens: int  # in a summary


class _Case(NamedTuple):
    """One document, ready to run. `prompts` has a prompt for each question, and then one for each fact."""

    prompts: list[list[int]]
    questions: list[Question]
    facts: list[Question]


@dataclass
class _Scores:
    """One setting's results over all documents so far."""

    summaries: list[str] = field(default_factory=list)
    rouge: list[float] = field(default_factory=list)
    facts_found: list[bool] = field(default_factory=list)
    reported: PartialMetrics = field(default_factory=PartialMetrics)  # by the requests themselves
    rechecked: PartialMetrics = field(default_factory=PartialMetrics)  # by `recheck`, over every token


def measure_quality(
    runtime: Runtime, documents: Sequence[Document], settings: Sequence[Setting], sample: Sample, reporter: Reporter
) -> Report:
    """Compares each setting with full verification at the same temperature. `runtime` must verify in full.

    All settings answer the same questions, and share one prefill of each document through the prefix cache.
    """
    baselines = {setting.temperature: _baseline_of(setting) for setting in settings}
    scores = {setting.name: _Scores() for setting in [*baselines.values(), *settings]}
    cases = [_make_case(runtime, document, sample, index) for index, document in enumerate(documents)]
    with ExitStack() as stack, reporter.task("Answering", len(cases) * len(scores)) as advance:
        engines = [(baseline, runtime) for baseline in baselines.values()]
        for setting in settings:
            engines.append((setting, stack.enter_context(closing(assemble(runtime.loaded, setting.options)))))
        for case in cases:
            prefill = runtime.input_processor.create_requests(case.prompts[0], SamplingParams(max_tokens=1))
            runtime.sync_engine.results([prefill])
            num_questions = len(case.questions)
            limits = [sample.max_tokens] * num_questions + [_FACT_ANSWER_TOKENS] * len(case.facts)
            for setting, engine in engines:
                params = [
                    SamplingParams(max_tokens=limit, temperature=setting.temperature, seed=seed)
                    for seed, limit in enumerate(limits)
                ]
                requests = list(map(engine.input_processor.create_requests, case.prompts, params))
                results = engine.sync_engine.results(requests)
                summaries = results[:num_questions]
                score = scores[setting.name]
                for question, result in zip(case.questions, summaries, strict=True):
                    score.summaries.append(result.text)
                    score.rouge.append(max(rouge_l(result.text, reference) for reference in question.references))
                    score.reported += result.partial_verification or PartialMetrics()
                for fact, result in zip(case.facts, results[num_questions:], strict=True):
                    score.facts_found.append(fact.references[0] in result.text)
                if engine is not runtime:
                    score.rechecked += recheck(runtime, summaries, params)
                advance(1)

    cells = [
        _cell(setting, scores[setting.name], scores[baselines[setting.temperature].name], sample)
        for setting, _ in engines
    ]
    first = scores[settings[0].name]
    sizes = {
        "documents": len(cases),
        "summaries": len(first.summaries),
        "planted_facts": len(first.facts_found),
        "mean_prompt_tokens": round(mean(len(case.prompts[0]) for case in cases)),
    }
    notes = [
        ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in sizes.items()) + ".",
        "± is a standard error. Drift is the share of the summaries' tokens that a full pass would have chosen "
        "differently; a request reports it for the tokens of partial steps alone.",
    ]
    return Report("quality", vars(sample) | sizes, {"cells": cells}, _table(cells), notes, _charts(cells))


def recheck(runtime: Runtime, results: Sequence[Result], params: Sequence[SamplingParams]) -> PartialMetrics:
    """Counts the answers' tokens that full verification would sample differently, given the same prefix and noise."""
    total = PartialMetrics()
    for result, request_params in zip(results, params, strict=False):
        (request,) = runtime.input_processor.create_requests(result.prompt_token_ids, request_params)
        grammar = request.sampler.grammar
        masks = []
        for token in result.token_ids[:-1]:
            masks.append(grammar.mask(()) if grammar else b"")
            request.tokens.append(token)
            request.sampler.commit([token])
        request.view = RecheckView(request.prompt_length, masks)
        with closing(runtime.sync_engine.run([request])) as outputs:
            output = next(outputs)
        if output.error or not output.partial:
            raise PacelineError(output.error)
        # The request has checked every token but the last, which it has just sampled.
        last = PartialMetrics(0, 0, 1, int(output.token_ids[0] != result.token_ids[-1]))
        total += output.partial + last
    return total


def _baseline_of(setting: Setting) -> Setting:
    name = f"full, temperature={setting.temperature:g}" if setting.temperature else "full"
    return replace(setting, name=name)


def _make_case(runtime: Runtime, document: Document, sample: Sample, index: int) -> _Case:
    truncated = document.truncated(runtime.input_processor.tokenizer, sample.context)
    text, facts = truncated.with_facts(sample.facts, random.Random(index))
    questions = truncated.questions[: sample.questions]
    if not questions:
        raise OptionError(f"document {index + 1} has no question about its first {sample.context:,} tokens")
    prompts = [
        runtime.input_processor.encode_chat([{"role": "user", "content": f"{text}\n\n{question.text}"}], _NO_THINKING)
        for question in questions + facts
    ]
    return _Case(prompts, questions, facts)


def _cell(setting: Setting, score: _Scores, full: _Scores, sample: Sample) -> dict[str, Any]:
    gaps = [rouge - full_rouge for rouge, full_rouge in zip(score.rouge, full.rouge, strict=True)]
    kept = [found for found, full_found in zip(score.facts_found, full.facts_found, strict=True) if full_found]
    return {
        "setting": setting.name,
        "rouge_l": mean(score.rouge),
        "rouge_l_minus_full": mean(gaps),
        "standard_error": stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0,
        "rouge_l_against_full": mean(map(rouge_l, score.summaries, full.summaries)),
        "facts_found": sum(score.facts_found),
        "facts_found_by_depth": [sum(score.facts_found[depth :: sample.facts]) for depth in range(sample.facts)],
        "share_of_fulls_facts": mean(kept) if kept else None,
        "drift": score.rechecked.drift,
        "drift_tokens": score.rechecked.num_checked_tokens,
        "reported_drift": score.reported.drift,
    }


def _charts(cells: Sequence[dict[str, Any]]) -> list[Chart]:
    def chart(title: str, key: str, scale: int = 1) -> Chart:
        points = ((title, cell["setting"], cell[key] and scale * cell[key]) for cell in cells)
        return Chart.of(f"{title} by setting", "", title, points)

    return [chart("ROUGE-L", "rouge_l"), chart("Facts found", "facts_found"), chart("Drift, %", "drift", 100)]


def _table(cells: Sequence[dict[str, Any]]) -> list[list[str]]:
    heading = ["", "ROUGE-L", "minus full", "against full", "facts", "by depth", "of full's", "drift", "reported"]
    return [heading] + [
        [
            cell["setting"],
            f"{cell['rouge_l']:.1f}",
            f"{cell['rouge_l_minus_full']:+.1f} ± {cell['standard_error']:.1f}",
            f"{cell['rouge_l_against_full']:.1f}",
            str(cell["facts_found"]),
            " ".join(map(str, cell["facts_found_by_depth"])),
            percent(cell["share_of_fulls_facts"]),
            *("" if cell[key] is None else f"{cell[key]:.1%}" for key in ("drift", "reported_drift")),
        ]
        for cell in cells
    ]
