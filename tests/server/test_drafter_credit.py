"""A response says where each of its tokens came from, and names the drafters that drafted it."""

from collections import Counter
from contextlib import ExitStack

import pytest

from tests.engines import endless, random_prompt, runtime_with
from tests.kv_cache.views import SMALL_VIEW
from tests.server.servers import events, eventually, read_metrics, serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of

PER_DRAFTER = "num_accepted_tokens_per_drafter"


def test_origins_add_up_to_the_answer_and_to_its_figures(tiny):
    with serving(runtime_with(tiny, draft=(tiny, "lookup"), draft_tokens=4, **SMALL_VIEW)) as server:
        answer = server.complete("ab" * 80, max_tokens=60, ignore_eos=True, return_token_origins=True).json()
        series = read_metrics(server.http)
        undrafted = server.complete("ab" * 80, max_tokens=9, speculative=False).json()
        fields = {"n": 2, "stream": True, "stream_options": {"include_usage": True}, "return_token_origins": True}
        *chunks, totals = events(server.chat(max_tokens=20, **fields))
    (choice,), metrics = answer["choices"], answer["metrics"]
    origins = Counter(token["origin"] for token in choice["token_origins"])
    assert "".join(token["text"] for token in choice["token_origins"]) == choice["text"]
    assert origins.total() == 60
    assert 60 - origins["target"] == metrics["speculative_decoding"]["num_accepted_draft_tokens"]
    assert origins["model"] > 0
    assert series["spec_decode_speedup"] == pytest.approx(metrics["speculative_decoding"]["speedup"], rel=0.2)
    partial_steps = sum(token["partial"] and token["origin"] == "target" for token in choice["token_origins"])
    assert partial_steps == metrics["partial_verification"]["num_partial_steps"] > 0

    def by_name(origins):
        names = {"prompt lookup": "lookup", f"{tiny} (q5_k)": "model"}
        return {name: count for name, origin in names.items() if (count := origins[origin] + origins["both"])}

    assert metrics["speculative_decoding"][PER_DRAFTER] == by_name(origins)
    assert {name: series[f"spec_decode_{PER_DRAFTER}_total[{name}]"] for name in by_name(origins)} == by_name(origins)
    assert undrafted["metrics"]["speculative_decoding"][PER_DRAFTER] == {}
    streamed = Counter(token["origin"] for chunk in chunks for token in chunk["choices"][0]["token_origins"])
    assert totals["metrics"]["speculative_decoding"][PER_DRAFTER] == by_name(streamed) != {}


@pytest.mark.parametrize("is_behind", [False, True])
def test_a_request_that_moves_to_another_remote_drafter_credits_each(tiny, tiny_cousin, patient_target, is_behind):
    with ExitStack() as first, ExitStack() as second:
        stacks = {str(tiny): first, str(tiny_cousin): second}
        addresses = [stack.enter_context(drafter_thread(model)).address for model, stack in stacks.items()]
        with target_of(tiny, *addresses, draft_mode="ordinary", is_behind=is_behind) as target:
            requests, lost = target.input_processor.create_requests(random_prompt(12), endless(80)), None
            for output in target.sync_engine.run(requests):
                if not lost and output.speculation.num_accepted_draft_tokens > 5:
                    (lost,) = [client for client in target.remote.clients if client.sessions]
                    stacks[lost.model].close()
                    eventually(lambda lost=lost: not lost.is_up)
    assert output.accepted_per_drafter.keys() == stacks.keys()
    assert sum(output.accepted_per_drafter.values()) == output.speculation.num_accepted_draft_tokens
    assert 5 < output.accepted_per_drafter[lost.model] <= 5 + 3 * 4  # That round, and at most two more.
