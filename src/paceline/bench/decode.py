"""Decode speed. The contenders take turns on each prompt, since a machine's speed drifts."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from paceline.bench.charts import Chart
from paceline.bench.peer import Peer
from paceline.bench.preflight import check_concurrency
from paceline.bench.prompts import WARM_UP, Prompt
from paceline.bench.report import Report, Spread
from paceline.bench.timing import Arrival, Decoded
from paceline.build import Runtime
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter


@dataclass(frozen=True)
class _Turn:
    category: str
    decoded: dict[str, Decoded]  # by contender
    tokens_per_step: float
    same_tokens: bool


class OwnEngine:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.decoded = Decoded.total([])
        self.steps: dict[bool, list[list[list[int]]]] = {}  # the last answers, with and without drafts, step by step

    def decode(self, prompts: Sequence[Prompt], params: SamplingParams, *, speculative: bool) -> Decoded:
        for _ in self.updates(prompts, params, speculative=speculative):
            pass
        return self.decoded

    def updates(self, prompts: Sequence[Prompt], params: SamplingParams, *, speculative: bool) -> Iterator[int]:
        """Yields the count of tokens so far. The clock stops while the caller has the turn."""
        input_processor, sync_engine = self.runtime.input_processor, self.runtime.sync_engine
        encoded = [input_processor.encode_chat(prompt.messages) for prompt in prompts]
        if len(prompts) > 1:  # fills the prefix cache, so that no prompt is read while others decode
            list(
                sync_engine.complete(
                    [input_processor.create_requests(tokens, SamplingParams(max_tokens=1)) for tokens in encoded]
                )
            )
        sequences = [
            input_processor.create_requests(tokens, replace(params, speculative=speculative))[0] for tokens in encoded
        ]
        times: dict[int, list[float]] = {sequence.request_id: [] for sequence in sequences}
        steps: dict[int, list[list[int]]] = {request_id: [] for request_id in times}
        paused, count = 0.0, 0
        for update in sync_engine.run(sequences):
            if update.error:
                raise PacelineError(update.error)
            now = time.perf_counter()
            times[update.request_id].append(now - paused)
            steps[update.request_id].append(update.token_ids)
            yield (count := count + len(update.token_ids))
            paused += time.perf_counter() - now
        self.steps[speculative] = list(steps.values())
        self.decoded = Decoded.together(
            [Arrival(times[key][0], times[key][-1], sum(map(len, steps[key][1:]))) for key in times]
        )

    def turn(self, category: str, decoded: dict[str, Decoded]) -> _Turn:
        drafted, plain = (
            [[token for step in answer for token in step] for answer in self.steps[key]] for key in (True, False)
        )
        return _Turn(category, decoded, sum(map(len, drafted)) / sum(map(len, self.steps[True])), drafted == plain)


def measure_decode(
    runtime: Runtime,
    peers: Sequence[Peer],
    prompts: Sequence[Prompt],
    params: SamplingParams,
    concurrency: int,
    repeats: int,
    reporter: Reporter,
) -> Report:
    check_concurrency(runtime, concurrency)
    ours = OwnEngine(runtime)
    contenders: dict[str, Callable[[Sequence[Prompt], SamplingParams], Decoded]] = {
        "paceline": partial(ours.decode, speculative=True),
        "plain": partial(ours.decode, speculative=False),
        **{peer.name: peer.decode for peer in peers},
    }
    for prompt in prompts:  # a prompt that cannot run is refused now, not after minutes of measuring
        runtime.input_processor.create_requests(runtime.input_processor.encode_chat(prompt.messages), params)
    for decode in contenders.values():
        decode([WARM_UP], replace(params, max_tokens=16, min_tokens=16, seed=0))

    names = list(contenders)
    batches = [prompts[start : start + concurrency] for start in range(0, len(prompts), concurrency)] * repeats
    turns = []
    with reporter.task("Measuring", len(batches) * len(names)) as advance:
        for number, batch in enumerate(batches):
            decoded = {}
            for offset in range(len(names)):
                name = names[(number + offset) % len(names)]
                decoded[name] = contenders[name](batch, replace(params, seed=number))
                advance(1)
            turns.append(ours.turn(batch[0].category if concurrency == 1 else "mixed", decoded))

    settings = {
        "prompts": len(prompts),
        "concurrency": concurrency,
        "repeats": repeats,
        "temperature": params.temperature,
    }
    return _report(turns, names, settings | {"max_tokens": params.max_tokens, "stop_at_eos": not params.min_tokens})


def _report(turns: list[_Turn], names: list[str], settings: dict[str, Any]) -> Report:
    def summary(chosen: list[_Turn]) -> dict[str, Any]:
        return {
            "tokens_per_second": {name: Decoded.total(turn.decoded[name] for turn in chosen).rate for name in names},
            "tokens_per_step": sum(turn.tokens_per_step for turn in chosen) / len(chosen),
        }

    categories = {
        name: summary([turn for turn in turns if turn.category == name])
        for name in dict.fromkeys(turn.category for turn in turns)
    }
    overall = summary(turns)
    table = [["tokens/s", *names, "tokens a step"]]
    for category, row in [*categories.items(), ("all", overall)]:
        table.append(
            [category, *(f"{rate:.1f}" for rate in row["tokens_per_second"].values()), f"{row['tokens_per_step']:.2f}"]
        )

    ratios, notes = {}, []
    for top, bottom in [("paceline", name) for name in names[1:]] + [("plain", name) for name in names[2:]]:
        pairs = [(turn.decoded[top].rate, turn.decoded[bottom].rate) for turn in turns]
        if each := [upper / lower for upper, lower in pairs if upper and lower]:
            total = overall["tokens_per_second"][top] / overall["tokens_per_second"][bottom]
            ratios[f"{top} / {bottom}"] = {"overall": total, **asdict(Spread.of(each))}
            notes.append(f"{top} / {bottom}: {total:.2f} overall; median of {len(each)} turns {Spread.of(each)}")
    same = all(turn.same_tokens for turn in turns)
    notes.append(f"plain is Paceline with no drafts. Its tokens were {'the same' if same else 'NOT the same'}.")
    results = {
        **overall,
        "ratios": ratios,
        "same_tokens": same,
        "categories": categories,
        "turns": [asdict(turn) for turn in turns],
    }
    return Report("decode", settings, results, table, notes, _charts(categories | {"all": overall}))


def _charts(categories: dict[str, dict[str, Any]]) -> list[Chart]:
    rates = {category: row["tokens_per_second"] for category, row in categories.items()}
    speeds = [(name, category, rate) for category, row in rates.items() for name, rate in row.items()]
    gains = (
        (f"over {name}", category, rates[category]["paceline"] / rate)
        for name, category, rate in speeds
        if name != "paceline" and rate
    )
    return [
        Chart.of("Speed-up by prompt category", "", "Paceline's speed over the other's", gains, ("the same speed", 1)),
        Chart.of("Speed by prompt category", "", "tokens/s", speeds),
    ]
