"""Remote drafting against the alternatives. The contenders are engines that share one copy of the weights."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from paceline.bench.decode import OwnEngine
from paceline.bench.drafter_process import DrafterProcess
from paceline.bench.preflight import check_concurrency, check_kv, unshared_tokens
from paceline.bench.prompts import WARM_UP, Prompt
from paceline.bench.remote_report import Prices, Turn, remote_report
from paceline.bench.remote_setup import CONTENDERS, Latencies, has_fixed_length
from paceline.bench.report import Report
from paceline.bench.timing import alternate
from paceline.build import Runtime, assemble
from paceline.config import EngineOptions
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.utils.progress import Reporter

_READER = "reader"  # an engine apart, so that no contender learns its costs from reading prompts


@dataclass(frozen=True)
class Sweep:
    contenders: Sequence[str]
    batches: dict[int, list[list[Prompt]]]  # by concurrency, repeats included
    traffic: Sequence[float]
    params: SamplingParams
    prices: Prices

    def runs(self, concurrency: int, share: float) -> list[str]:
        """Those with a fixed draft length are there for their survival, which one request shows best."""
        is_quietest = concurrency == min(self.batches) and not share
        return [name for name in self.contenders if is_quietest or not has_fixed_length(name)]

    def races(self, concurrency: int) -> list[tuple[list[str], float]]:
        """With traffic each runs alone, or the drafter's users would be served in the others' time."""
        return [
            (names, share)
            for share in self.traffic
            for names in ([[name] for name in self.runs(concurrency, share)] if share else [self.runs(concurrency, 0)])
            if names
        ]


def measure_remote(
    runtime: Runtime, options: EngineOptions, drafter: DrafterProcess, sweep: Sweep, reporter: Reporter
) -> Report:
    """`options` name the draft model that `runtime` has loaded and that `drafter` serves."""
    lookup = ("lookup",) if "lookup" in options.draft else ()
    for batch in itertools.chain(*sweep.batches.values()):  # refused now, not after minutes of measuring
        _check_room(runtime, options, batch, sweep)

    work = [(size, batch) for size, batches in sweep.batches.items() for batch in batches if sweep.races(size)]
    if not work:
        raise OptionError("those contenders run only with an idle drafter; add --drafter-traffic 0")

    with ExitStack() as stack:
        engines = {}
        for name in [_READER, *sweep.contenders]:
            draft = {"plain": ("none",), "local": options.draft}.get(name, (drafter.address, *lookup))
            own_options = replace(options, draft=draft, draft_key=None, **CONTENDERS.get(name, {}))
            engines[name] = OwnEngine(stack.enter_context(closing(assemble(runtime.loaded, own_options))))
            engines[name].decode([WARM_UP], replace(sweep.params, max_tokens=16, min_tokens=16), speculative=True)

        turns: list[Turn] = []
        with reporter.task("Measuring", sum(len(sweep.races(size)) for size, _ in work)) as advance:
            for number, (size, batch) in enumerate(work):
                # Both sides read the prompts now, so that no contender pays for it.
                engines[_READER].decode(batch, SamplingParams(max_tokens=2, min_tokens=2), speculative=True)
                races, params = sweep.races(size), replace(sweep.params, seed=number)
                for names, share in races[number % len(races) :] + races[: number % len(races)]:
                    order = names[number % len(names) :] + names[: number % len(names)]
                    turns += _race({name: engines[name] for name in order}, drafter, batch, params, share)
                    advance(1)

    settings = {
        "concurrency": list(sweep.batches),
        "drafter_traffic": list(sweep.traffic),
        "drafter_capacity_requests_per_second": drafter.capacity if any(sweep.traffic) else None,
        "max_tokens": sweep.params.max_tokens,
        "temperature": sweep.params.temperature,
        "lookup": bool(lookup),
        "draft_tokens": options.draft_tokens,
        "draft_fanout": options.draft_fanout,
    }
    return remote_report(turns, settings, sweep.prices)


def _check_room(runtime: Runtime, options: EngineOptions, batch: Sequence[Prompt], sweep: Sweep) -> None:
    prompts = [runtime.input_processor.encode_chat(prompt.messages) for prompt in batch]
    for prompt in prompts:
        runtime.input_processor.create_requests(prompt, sweep.params)
    check_concurrency(runtime, len(batch))
    engines, lengths = len(sweep.runs(len(batch), 0.0)), [len(prompt) for prompt in prompts]
    copies = 1 if options.enable_prefix_caching else engines
    check_kv(runtime, copies * sum(lengths) + engines * unshared_tokens(lengths, sweep.params))


def _race(
    engines: dict[str, OwnEngine],
    drafter: DrafterProcess,
    batch: Sequence[Prompt],
    params: SamplingParams,
    share: float,
) -> Iterator[Turn]:
    before, drafter_before = {name: _counts(one.runtime) for name, one in engines.items()}, drafter.metrics()
    running = {name: one.updates(batch, params, speculative=True) for name, one in engines.items()}
    costs: list[tuple[LatencyModel, LatencyModel]] = []
    with drafter.traffic(share, params.seed or 0) as traffic:
        for name in alternate(running):
            if name == "hybrid" and (cost := engines[name].runtime.latency_model):
                now = drafter.metrics()
                costs.append((replace(cost), LatencyModel(now["pass_seconds"], now["row_seconds"])))
    drafter_counts = {key: value - drafter_before.get(key, 0) for key, value in drafter.metrics().items()}

    for name, engine in engines.items():
        runtime, steps = engine.runtime, engine.steps[True]
        tokens = [[token for step in answer for token in step] for answer in steps]
        context = (
            mean(len(runtime.input_processor.encode_chat(prompt.messages)) for prompt in batch) + len(tokens[0]) / 2
        )
        yield Turn(
            contender=name,
            concurrency=len(batch),
            drafter_traffic=share,
            number=params.seed or 0,
            decoded=engine.decoded,
            steps=sum(len(answer) - 1 for answer in steps),
            counts={key: value - before[name][key] for key, value in _counts(runtime).items()},
            own=traffic,
            latencies=_latencies(runtime, costs, drafter_counts, context) if name == "hybrid" else None,
            tokens=tokens,
        )


def _counts(runtime: Runtime) -> dict[str, Any]:
    if not (remote := runtime.remote):
        return {}
    missed = sum(link.counts.missed_deadlines for link in remote.clients)
    rounds = {f"{mode}_rounds": count for mode, count in remote.modes.rounds.items()}
    return {**rounds, **vars(remote.predrafts), "wait_seconds": remote.wait_seconds, "missed_deadlines": missed}


def _latencies(
    runtime: Runtime,
    costs: Sequence[tuple[LatencyModel, LatencyModel]],
    drafter_counts: dict[str, float],
    context: float,
) -> Latencies | None:
    """`costs` are what the target and the drafter had learnt of their passes, from time to time."""
    right, wrong = (drafter_counts[f"first_choices_total{outcome}"] for outcome in ("right", "wrong"))
    if not (runtime.remote and right + wrong):
        return None
    verify_seconds, draft_seconds = (mean(pair[side].floor_seconds for pair in costs) for side in (0, 1))
    return Latencies(
        verify_seconds=verify_seconds,
        verify_row_seconds=mean(target.row_seconds for target, _ in costs),
        verify_kv_seconds=verify_seconds * runtime.models[0].slot_share * context,
        draft_seconds=draft_seconds,
        draft_row_seconds=mean(small.row_seconds for _, small in costs),
        draft_kv_seconds=draft_seconds * runtime.models[1].slot_share * context,
        round_trip_seconds=next(iter(runtime.remote.clients)).round_trip,
        acceptance=right / (right + wrong),
    )
