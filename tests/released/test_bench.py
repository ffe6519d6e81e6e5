"""The JSON of `paceline bench`. Much of it comes from dataclasses, so renaming a field would rename a key."""

import json

import pytest

from tests.engines import runtime_with
from tests.released.fixtures import RELEASE, missing_keys, read_json
from tests.server.servers import serving

COMMANDS = read_json(RELEASE / "bench/commands.json")


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    """No figure is compared here, so the simulations and the bandwidth probe can be small."""
    monkeypatch.setattr("paceline.bench.rows._PROBE_BYTES", 2**20)
    monkeypatch.setattr("paceline.bench.plan._REQUEST_ROUNDS", 0)


def run_benchmark(cli, command):
    done = cli("bench", *command.split(), "--json")
    assert done.status == 0, done.err
    return json.loads(done.out)


# `remote` starts a second process, so tests/bench/test_remote.py checks its keys in the run that it makes anyway.
@pytest.mark.parametrize("name", ["decode", "prefill", "rows", "perplexity", "long", "quality", "plan"])
def test_a_benchmark_writes_every_released_key(cli, name):
    document = run_benchmark(cli, COMMANDS[name])
    assert (document["version"], document["benchmark"]) == (1, name)
    assert missing_keys(read_json(f"bench/{name}.json"), document) == []


def test_serve_writes_every_released_key(cli):
    with serving(runtime_with("model", draft="none", threads=1)) as server:
        document = run_benchmark(cli, COMMANDS["serve"].replace("URL", server.url))
    missing = missing_keys(read_json("bench/serve.json"), document)
    # So small a model may send a whole answer in one chunk, and then the time per token is null.
    assert [path for path in missing if "time_per_output_token" not in path[:-1]] == []


def test_plan_reads_the_measurements_of_remote(cli):
    measured = read_json("bench/remote.json")["results"]["cells"]
    planned = run_benchmark(cli, "plan --from bench/remote.json --draft-tokens 1 --draft-fanout 1")

    def speeds(cells, key):
        return {(cell["contender"], cell["concurrency"], cell["drafter_traffic"]): cell[key] for cell in cells}

    assert speeds(planned["results"]["cells"], "measured_tokens_per_second") == speeds(measured, "tokens_per_second")
    latencies = [cell["latencies"] | {"is_asynchronous": False} for cell in measured if cell["contender"] == "hybrid"]
    assert [case["latencies"] for case in planned["settings"]["cases"]] == latencies
