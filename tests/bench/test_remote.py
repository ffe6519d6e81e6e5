"""The benchmark of remote drafting, and the simulator against closed forms. No measured speed is asserted."""

import json
import os
from dataclasses import replace

import pytest

from paceline.bench import simulator
from paceline.bench.remote import Sweep
from paceline.bench.remote_setup import CONTENDERS, Latencies
from paceline.bench.simulator import Scenario, simulate
from tests.checkpoints import edited_copy
from tests.released.fixtures import RELEASE, missing_keys, read_json

# Rows are free and the wire is instant, as the paper assumes.
IDEAL = Latencies(0.05, 1e-7, 0.0, 0.004, 1e-8, 0.0, 0.0, acceptance=0.7)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="each model needs a core")
@pytest.mark.usefixtures("patient_target")
def test_every_contender_runs_and_the_result_feeds_the_simulator(cli, tiny, tmp_path):
    model = edited_copy(tiny, tmp_path / "model", max_position_embeddings=1024)
    cores = os.sched_getaffinity(0)
    flags = "--draft", model, "--draft-tokens", 3, "--concurrency", 2, "--num-prompts", 2, "--max-tokens", 60
    prices = "--target-price", 3, "--draft-price", 1
    done = cli("bench", "remote", model, *flags, *prices, "--drafter-cores", 1, "--output", tmp_path / "out")
    assert done.status == 0, done.err
    assert os.sched_getaffinity(0) == cores
    missing = missing_keys(read_json(RELEASE / "bench/remote.json"), read_json(tmp_path / "out"))
    # The drafter's users arrive at random. If none does in so short a run, their latency is null.
    assert [path for path in missing if "own_latency_seconds" not in path[:-1]] == []
    results = json.loads((tmp_path / "out").read_text())["results"]
    cells = {(cell["contender"], bool(cell["drafter_traffic"])): cell for cell in results["cells"]}
    assert results["same_tokens"]
    assert {name for name, _ in cells} == set(CONTENDERS)
    plain, busy = cells["plain", False], cells["hybrid", True]
    assert plain["accepted_length"] == 1 < cells["ordinary", False]["accepted_length"]
    assert plain["revenue_per_device_hour"] == pytest.approx(3 * plain["tokens_per_second"] * 0.0036 / (len(cores) - 1))
    earned = 3 * busy["tokens_per_second"] + busy["own_tokens_per_second"]
    assert busy["revenue_per_device_hour"] == pytest.approx(earned * 0.0036 / len(cores))

    kept = [cell for cell in results["cells"] if cell["contender"] in ("plain", "hybrid")]
    (tmp_path / "out").write_text(json.dumps({"version": 1, "results": {"cells": kept}}))
    planned = json.loads(cli("bench", "plan", "--from", tmp_path / "out", "--json").out)["results"]
    assert planned["simulated"]
    assert not cells["hybrid", False]["latencies"]["is_asynchronous"]
    assert planned["cells"][0]["measured_tokens_per_second"] == kept[0]["tokens_per_second"]


def test_a_fixed_draft_length_runs_only_at_the_lowest_load():
    sweep = Sweep(["fixed"], {1: [], 4: []}, [0.0, 0.3], params=None, prices=None)
    assert (sweep.groups(1), sweep.groups(4)) == ([(["fixed"], 0.0)], [])


def test_plain_decoding_takes_one_pass_a_token_and_on_a_cpu_the_hosts_time():
    def host_seconds(requests, is_asynchronous):
        latencies = replace(IDEAL, is_asynchronous=is_asynchronous)
        return requests / simulate(Scenario(latencies, requests, draft_tokens=0), 3).tokens_per_second - 0.05

    assert 1e-4 < host_seconds(8, False) < host_seconds(256, False) < 5e-3
    assert host_seconds(256, True) == pytest.approx(0, abs=1e-6)


def test_a_gpu_is_idle_in_ordinary_rounds_but_not_in_parallel_ones():
    def idle_seconds(mode):
        outcome = simulate(Scenario(replace(IDEAL, acceptance=1.0), 4, mode=mode, fanout=1, draft_tokens=3), 10)
        return 4 * outcome.accepted_length / outcome.tokens_per_second - 0.05

    assert idle_seconds("parallel") == pytest.approx(0, abs=1e-6)
    assert 1e-3 < idle_seconds("ordinary") < 5e-3


def test_a_perfect_drafter_gives_the_papers_throughputs(monkeypatch):
    for name in "_READING", "_QUEUING", "_ROUND_REQUEST":  # The paper's formulas have no host.
        monkeypatch.setattr(simulator, name, simulator._HostTime(0.0, 0.0))
    perfect = Scenario(replace(IDEAL, acceptance=1.0), 4, draft_tokens=3)
    serial, parallel = replace(perfect, mode="ordinary"), replace(perfect, mode="parallel", fanout=1)
    assert simulate(serial, 60).tokens_per_second == pytest.approx(4 * 4 / (0.05 + 3 * 0.004), rel=0.05)
    assert simulate(parallel, 60).tokens_per_second == pytest.approx(4 * 4 / 0.05, rel=0.05)


def test_a_target_faster_than_its_drafter_loses_in_parallel_mode_but_not_in_hybrid():
    slow = Scenario(replace(IDEAL, draft_seconds=0.1), 4, fanout=1)
    plain = 4 / 0.05
    assert simulate(replace(slow, mode="parallel", draft_tokens=3), 60).tokens_per_second < 0.7 * plain
    assert simulate(slow, 200).tokens_per_second > 0.95 * plain


def test_more_outcomes_survive_more_often():
    single = Scenario(IDEAL, 2, mode="ordinary", fanout=1, draft_tokens=4)
    assert simulate(replace(single, fanout=16), 50).survival > 2 * simulate(single, 50).survival


def test_plan_says_that_it_is_simulated_and_what_it_includes(cli, tmp_path):
    done = cli("bench", "plan", "--verify-ms", 10, "--draft-ms", 50, "--concurrency", 64)
    assert "does not pay" in done.out
    assert "These figures are simulated.\n" in done.out
    assert "the host spends in Python" in done.out
    assert "the host spends in Python" in " ".join(cli("bench", "plan", "--help").out.split())
    assert "--draft-ms" in cli("bench", "plan", "--verify-ms", 10).err
    (tmp_path / "other").write_text('{"version": 1, "results": {}}')
    assert "is not a result of bench remote" in cli("bench", "plan", "--from", tmp_path / "other").err
