"""No cache shows one API key what another has sent."""

from contextlib import ExitStack, closing

import pytest

from tests.checkpoints import QWEN35, write_checkpoint, write_relabelled
from tests.engines import random_prompt, runtime_with
from tests.heads import write_head
from tests.server.servers import serving
from tests.spec_decode.remote.fleet import drafter_thread, wait_until_empty

KEYS = ("a", "b")
PROMPT = random_prompt(110)
MESSAGES = [{"role": "user", "content": "a secret " * 10}]
BODIES = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
}


def is_hit(server, key, path="/v1/completions", **fields):
    usage = server.http.post(path, json=BODIES[path] | fields, headers={"x-api-key": key}).json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return bool(details["cached_tokens"] if details else usage["cache_read_input_tokens"])


@pytest.mark.parametrize("path", BODIES)
def test_in_each_api(tiny, path):
    with serving(runtime_with(tiny, draft="none"), api_keys=KEYS) as server:
        assert [is_hit(server, key, path) for key in "abab"] == [False, False, True, True]
        assert [is_hit(server, key, path, cache_salt="shared") for key in "aba"] == [False, False, True]


@pytest.mark.parametrize("settings", [{}, QWEN35], ids=["pages", "checkpoints"])
def test_on_disk(tmp_path, settings):
    model = write_checkpoint(tmp_path / "model", **settings)
    for keys, asking, hits in (KEYS, "a", [False]), (KEYS[::-1], "ba", [False, True]), ((), "a", [False]):
        with (
            closing(runtime_with(model, draft="none", prefix_cache_dir=tmp_path)) as runtime,
            serving(runtime, api_keys=keys) as server,
        ):
            assert [is_hit(server, key) for key in asking] == hits


@pytest.mark.usefixtures("patient_target")
@pytest.mark.parametrize("kind", ["model", "translated", "head", "remote"])
def test_in_a_drafter(tiny, tmp_path, kind):
    """A drafter reports no hits, so this counts the pages that each request adds to its cache."""
    with ExitStack() as stack:
        remote = stack.enter_context(drafter_thread(tiny)) if kind == "remote" else None
        writers = {"translated": lambda folder: write_relabelled(tiny, folder), "head": write_head}
        draft = remote.address if remote else writers[kind](tmp_path / kind) if kind in writers else tiny
        runtime = stack.enter_context(closing(runtime_with(tiny, draft=draft, draft_tokens=2, draft_mode="ordinary")))
        server = stack.enter_context(serving(runtime, api_keys=KEYS))
        cached = (remote.runtime if remote else runtime).loaded.all_models[-1].allocator._index._pages
        num_added = []
        for key in "aab":
            num_before = len(cached)
            is_hit(server, key, prompt="some words " * 10, max_tokens=12, temperature=0, ignore_eos=True)
            wait_until_empty((remote or server).http)
            num_added.append(len(cached) - num_before)
    assert num_added[1] <= 1
    assert min(num_added[0], num_added[2]) >= 5


@pytest.mark.usefixtures("patient_target")
def test_a_drafters_own_clients_do_not_see_its_targets_prompts(tiny):
    with (
        drafter_thread(tiny) as remote,
        closing(runtime_with(tiny, draft=remote.address, draft_tokens=2, draft_mode="ordinary")) as runtime,
        serving(runtime) as target,
    ):
        answer = target.complete(PROMPT, max_tokens=12, ignore_eos=True).json()
        assert answer["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"]
        assert [is_hit(remote, "a") for _ in range(2)] == [False, True]
