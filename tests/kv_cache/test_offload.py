"""Offloading changes where KV lies, and no bit of any answer."""

import errno
import os
import resource
import stat
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from paceline import OptionError, PacelineError
from tests.engines import assert_idle, complete, endless, load, outcome, random_prompt
from tests.kv_cache.views import LONG, MEMORY_PAGES, PAGE_BYTES, SMALL_VIEW, engine, run
from tests.server.servers import read_metrics, serving

SHORT = random_prompt(30, 1)
PARAMS = endless(50, temperature=1, seed=2, logprobs=2)


def offloading(model, folder, **options):
    return engine(model, **{"kv_cache_memory_bytes": MEMORY_PAGES * PAGE_BYTES, "kv_offload": folder} | options)


def open_files(folder):
    return [link for link in Path("/proc/self/fd").iterdir() if link.exists() and str(folder) in str(link.readlink())]


@contextmanager
def disk_of(pages):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (pages * PAGE_BYTES, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


VIEWS = {
    "full": {},
    "rectify": SMALL_VIEW,
    "reselect": SMALL_VIEW | {"refresh": "reselect", "kv_score": "summary"},
    "no window": SMALL_VIEW | {"kv_window": 0},
}


# A back end sees only how blocks are scored. Every view's prefill and refreshes attend to the whole context.
@pytest.mark.parametrize(
    ("backend", "name"), [*(("auto", name) for name in VIEWS), ("reference", "rectify"), ("reference", "reselect")]
)
def test_a_context_larger_than_memory_gives_the_same_answer_and_is_cached(deep, tmp_path, backend, name):
    view = VIEWS[name]
    options = view | {"backend": backend, "max_num_batched_tokens": 70, "draft": "lookup", "draft_tokens": 6}
    memory = {"kv_cache_memory_bytes": MEMORY_PAGES * PAGE_BYTES * 2 // 3} if backend == "reference" else {}
    runtime, resident = offloading(deep, tmp_path, **options, **memory), engine(deep, **options)
    assert runtime.engine.runner.allocator.capacity == MEMORY_PAGES * 16 < len(LONG)
    for cached in 0, 768 if view else 784:
        result, expected = run(runtime, LONG, PARAMS), run(resident, LONG, PARAMS)
        assert outcome(result) == outcome(expected)
        assert (result.num_cached_tokens, result.partial_verification) == (cached, expected.partial_verification)
    assert_idle(runtime)
    assert runtime.loaded.offload_pool.allocator.pool.held == 0


@pytest.mark.parametrize(("refresh", "rows", "interval"), [("reselect", 128, 20), ("rectify", 200, 66)])
def test_long_drafts_that_are_accepted_stay_within_the_ring(deep, tmp_path, refresh, rows, interval):
    params = endless(470, logit_bias={5: 100}, logprobs=2)
    view = SMALL_VIEW | {"draft": "lookup", "draft_tokens": 64, "max_num_batched_tokens": rows}
    view |= {"refresh": refresh, "refresh_interval": interval}
    result = run(offloading(deep, tmp_path, **view, kv_cache_memory_bytes=50 * PAGE_BYTES), LONG, params)
    assert result.speculation.mean_acceptance_length > 10
    assert outcome(result) == outcome(run(engine(deep, **view), LONG, params))


def test_partial_steps_do_not_touch_the_file_and_a_refresh_reads_it_once(deep, tmp_path, monkeypatch):
    runtime, reads = offloading(deep, tmp_path, **SMALL_VIEW, max_num_batched_tokens=64), []
    read = runtime.loaded.offload_pool.store.read
    monkeypatch.setattr(runtime.loaded.offload_pool.store, "read", lambda *where: reads.append(read(*where)))
    counts = []
    for _ in runtime.sync_engine.run(runtime.input_processor.create_requests(LONG, endless(12))):
        counts.append(len(reads))
        reads.clear()
    assert counts[1:] == [0] * 9 + [7 * 50, 0]


def test_short_requests_stay_in_memory_beside_long_ones_and_one_that_outgrows_it_moves(deep, tmp_path):
    runtime = offloading(deep, tmp_path, max_num_batched_tokens=64)
    run(runtime, SHORT, PARAMS)
    assert runtime.loaded.offload_pool.allocator.pool.touched == 0
    prompts, params = [LONG, SHORT, LONG[::-1], SHORT[::-1]], [PARAMS, PARAMS, PARAMS, endless(700)]
    assert list(map(outcome, complete(runtime, prompts, params))) == list(
        map(outcome, complete(engine(deep), prompts, params))
    )
    assert_idle(runtime)


def test_the_file_is_private_has_no_name_and_is_given_back(deep, tmp_path):
    folder = tmp_path / "new" / "kv"
    options = {
        "kv_cache_memory_bytes": MEMORY_PAGES * PAGE_BYTES,
        "max_num_batched_tokens": 64,
        "enable_prefix_caching": False,
    }
    with load(deep, kv_offload=folder, **options) as llm:
        pieces = llm.stream(LONG, PARAMS)
        next(pieces)
        (file,) = open_files(folder)
        assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) == (0o600, 0)
        assert file.stat().st_size > 0
        pieces.close()
        assert file.stat().st_size == 0
    assert open_files(folder) == list(folder.iterdir()) == []


def test_a_full_disk_fails_that_request_and_no_other(deep, tmp_path):
    runtime = offloading(deep, tmp_path, kv_cache_memory_bytes=36 * PAGE_BYTES, max_num_batched_tokens=32)
    prompts = [SHORT, LONG, LONG[:-151:-1] * 4, LONG[:620]]
    expected = complete(engine(deep), prompts, [PARAMS] * 4)
    with disk_of(41):  # too small for the second's prompt, and for the last's answer
        results = complete(runtime, prompts, [PARAMS] * 4)
    assert [outcome(results[index]) for index in (0, 2)] == [outcome(expected[index]) for index in (0, 2)]
    for failed in results[1::2]:
        assert isinstance(failed, PacelineError)
        assert f"offloaded KV cache in {tmp_path}" in str(failed)
    assert_idle(runtime)
    assert outcome(run(runtime, LONG, PARAMS)) == outcome(expected[1])


def test_a_full_disk_fails_a_request_for_no_tokens_too(deep, tmp_path):
    runtime = offloading(deep, tmp_path)
    (request,) = runtime.input_processor.create_requests(LONG, replace(PARAMS, max_tokens=0))
    runtime.text_engine.add(request)
    with disk_of(30):
        (output,) = [output for _ in range(50) for output in runtime.text_engine.step()]
    assert (output.finish_reason, "offloaded KV cache" in output.error) == (None, True)


def test_requests_that_fit_the_disk_one_at_a_time_take_turns(deep, tmp_path):
    runtime = offloading(deep, tmp_path, kv_cache_memory_bytes=70 * PAGE_BYTES, max_num_batched_tokens=64)
    prompts = [random_prompt(1150, seed) for seed in range(2)]
    with disk_of(100):
        results = complete(runtime, prompts, [PARAMS] * 2)
    assert list(map(outcome, results)) == list(map(outcome, complete(engine(deep), prompts, [PARAMS] * 2)))
    assert_idle(runtime)


@pytest.mark.parametrize("call", ["preadv", "pwrite"])
def test_a_failing_disk_fails_that_request_and_leaves_nothing_bad_in_the_cache(deep, tmp_path, monkeypatch, call):
    runtime, works, calls = offloading(deep, tmp_path, max_num_batched_tokens=64), getattr(os, call), iter(range(30))

    def failing(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.EIO, "Input/output error")
        return works(*arguments)

    expected = complete(engine(deep), [SHORT, LONG], [PARAMS] * 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing)
        short, failed = complete(runtime, [SHORT, LONG], [PARAMS] * 2)
    assert "Input/output error" in str(failed)
    assert [outcome(short), outcome(run(runtime, LONG, PARAMS))] == list(map(outcome, expected))


def test_the_server_blames_itself_for_a_full_disk(deep, tmp_path):
    with serving(offloading(deep, tmp_path)) as server:
        with disk_of(30):
            refused = server.http.post("/v1/completions", json={"prompt": LONG})
        assert (refused.status_code, "free some space" in refused.text) == (503, True)
        assert server.http.post("/v1/completions", json={"prompt": LONG}).is_success
        assert read_metrics(server.http)["kv_offload_bytes"] >= 50 * PAGE_BYTES


def test_what_cannot_work_is_refused_at_once(deep, tmp_path):
    with pytest.raises(OptionError, match="the KV cache holds 320"):
        run(offloading(deep, tmp_path, kv_cache_memory_bytes=20 * PAGE_BYTES), LONG, PARAMS)
    (tmp_path / "file").touch()
    with pytest.raises(PacelineError, match="cannot create the offloaded KV cache"):
        load("/no/model", kv_offload=tmp_path / "file")
