"""What partial verification does to answers about long documents."""

import math
import random
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from statistics import mean, stdev
from typing import Any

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


@dataclass(frozen=True)
class Setting:
    name: str
    options: EngineOptions
    temperature: float


@dataclass(frozen=True)
class Sample:
    context: int  # tokens of each document
    questions: int  # on each
    facts: int
    max_tokens: int


@dataclass
class _Answers:
    summaries: list[str] = field(default_factory=list)
    rouge: list[float] = field(default_factory=list)
    found: list[bool] = field(default_factory=list)
    reported: PartialMetrics = field(default_factory=PartialMetrics)
    rechecked: PartialMetrics = field(default_factory=PartialMetrics)


def measure_quality(
    runtime: Runtime, documents: Sequence[Document], settings: Sequence[Setting], sample: Sample, reporter: Reporter
) -> Report:
    """`runtime` verifies in full. Every setting answers the same questions, from one reading of each document."""
    fulls = {one.temperature: _full(one) for one in settings}
    answers = {one.name: _Answers() for one in [*fulls.values(), *settings]}
    cases = [_case(runtime, document, sample, number) for number, document in enumerate(documents)]
    with ExitStack() as stack, reporter.task("Answering", len(cases) * len(answers)) as advance:
        engines = [(one, runtime) for one in fulls.values()]
        engines += [(one, stack.enter_context(closing(assemble(runtime.loaded, one.options)))) for one in settings]
        for prompts, questions, facts in cases:
            runtime.sync_engine.results(
                [runtime.input_processor.create_requests(prompts[0], SamplingParams(max_tokens=1))]
            )
            for setting, engine in engines:
                limits = [sample.max_tokens] * len(questions) + [_FACT_ANSWER_TOKENS] * len(facts)
                params = [
                    SamplingParams(max_tokens=limit, temperature=setting.temperature, seed=seed)
                    for seed, limit in enumerate(limits)
                ]
                results = engine.sync_engine.results(list(map(engine.input_processor.create_requests, prompts, params)))
                own, summaries = answers[setting.name], results[: len(questions)]
                for question, result in zip(questions, summaries, strict=True):
                    own.summaries.append(result.text)
                    own.rouge.append(max(rouge_l(result.text, reference) for reference in question.references))
                    own.reported += result.partial_verification or PartialMetrics()
                own.found += [
                    fact.references[0] in one.text for fact, one in zip(facts, results[len(questions) :], strict=True)
                ]
                if engine is not runtime:
                    own.rechecked += recheck(runtime, summaries, params)
                advance(1)

    cells = [_cell(one, answers[one.name], answers[fulls[one.temperature].name], sample) for one, _ in engines]
    first = answers[settings[0].name]
    sizes = {"documents": len(cases), "summaries": len(first.summaries), "planted_facts": len(first.found)}
    sizes["mean_prompt_tokens"] = round(mean(len(prompts[0]) for prompts, _, _ in cases))
    notes = [
        ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in sizes.items()) + ".",
        "± is a standard error. Drift is the share of the summaries' tokens that a full pass would have chosen "
        "differently; a request reports it for the tokens of partial steps alone.",
    ]
    return Report("quality", vars(sample) | sizes, {"cells": cells}, _table(cells), notes, _charts(cells))


def recheck(runtime: Runtime, results: Sequence[Result], params: Sequence[SamplingParams]) -> PartialMetrics:
    """Has a full pass draw each token of the answers again, with the same noise."""
    total = PartialMetrics()
    for result, own in zip(results, params, strict=False):
        (sequence,) = runtime.input_processor.create_requests(result.prompt_token_ids, own)
        sample_specs = []
        for token in result.token_ids[:-1]:
            sample_specs.append(sequence.sampler.sample_spec(0, (), runtime.models[0].vocab_size))
            sequence.add_pending([token])
            sequence.emit_next()
        sequence.view = RecheckView(sequence.prompt_length, sample_specs)
        with closing(runtime.sync_engine.run([sequence])) as updates:
            update = next(updates)
        if update.error or not update.partial:
            raise PacelineError(update.error)
        last = PartialMetrics(0, 0, 1, int(update.token_ids[0] != result.token_ids[-1]))
        total += update.partial + last
    return total


def _full(setting: Setting) -> Setting:
    return replace(setting, name="full" + f", temperature={setting.temperature:g}" * bool(setting.temperature))


def _case(
    runtime: Runtime, document: Document, sample: Sample, number: int
) -> tuple[list[list[int]], list[Question], list[Question]]:
    fitted = document.fitted(runtime.input_processor.tokenizer, sample.context)
    text, facts = fitted.with_facts(sample.facts, random.Random(number))
    questions = fitted.questions[: sample.questions]
    if not questions:
        raise OptionError(f"document {number + 1} has no question about its first {sample.context:,} tokens")
    prompts = [
        runtime.input_processor.encode_chat([{"role": "user", "content": f"{text}\n\n{question.text}"}])
        for question in questions + facts
    ]
    return prompts, questions, facts


def _cell(setting: Setting, own: _Answers, full: _Answers, sample: Sample) -> dict[str, Any]:
    gaps = [ours - theirs for ours, theirs in zip(own.rouge, full.rouge, strict=True)]
    kept = [ours for ours, theirs in zip(own.found, full.found, strict=True) if theirs]
    return {
        "setting": setting.name,
        "rouge_l": mean(own.rouge),
        "rouge_l_minus_full": mean(gaps),
        "standard_error": stdev(gaps) / math.sqrt(len(gaps)) if len(gaps) > 1 else 0.0,
        "rouge_l_against_full": mean(map(rouge_l, own.summaries, full.summaries)),
        "facts_found": sum(own.found),
        "facts_found_by_depth": [sum(own.found[depth :: sample.facts]) for depth in range(sample.facts)],
        "share_of_fulls_facts": mean(kept) if kept else None,
        "drift": own.rechecked.drift,
        "drift_tokens": own.rechecked.num_checked_tokens,
        "reported_drift": own.reported.drift,
    }


def _charts(cells: Sequence[dict[str, Any]]) -> list[Chart]:
    shown = ("rouge_l", "ROUGE-L", 1), ("facts_found", "Facts found", 1), ("drift", "Drift, %", 100)
    return [
        Chart.of(
            f"{title} by setting",
            "",
            title,
            ((title, cell["setting"], cell[key] and scale * cell[key]) for cell in cells),
        )
        for key, title, scale in shown
    ]


def _table(cells: Sequence[dict[str, Any]]) -> list[list[str]]:
    heading = ["", "ROUGE-L", "minus full", "against full", "facts", "by depth", "of full's", "drift", "reported"]
    return [heading] + [
        [
            *(cell["setting"], f"{cell['rouge_l']:.1f}"),
            f"{cell['rouge_l_minus_full']:+.1f} ± {cell['standard_error']:.1f}",
            *(f"{cell['rouge_l_against_full']:.1f}", str(cell["facts_found"])),
            " ".join(map(str, cell["facts_found_by_depth"])),
            percent(cell["share_of_fulls_facts"]),
            *("" if cell[key] is None else f"{cell[key]:.1%}" for key in ("drift", "reported_drift")),
        ]
        for cell in cells
    ]
