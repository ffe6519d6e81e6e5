"""The stages of a step, one at a time."""

import pytest

from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, ROOT, Segment, SegmentBatch, shared_table
from paceline.engine.aux_workload import AuxBatch
from paceline.engine.batch import BatchLayout
from paceline.spec_decode.policy.budget import Budget
from tests.engines import ScriptedDrafter, assert_idle, complete, endless, greedy, runtime_with


def add(runtime, prompt, params):
    (request,) = runtime.input_processor.create_requests(prompt, params)
    runtime.engine.add(request)
    return request


def test_the_layout_places_every_kind_of_row(tiny):
    runtime = runtime_with(tiny, draft="none", max_num_batched_tokens=12)
    add(runtime, [5, 6, 7], endless(9))
    add(runtime, [5, 6, 7, 8], endless(9, prompt_logprobs=0))
    add(runtime, [9] * 20, endless(9))
    aux = SegmentBatch.of([Segment([1, 2, 3], range(3), 3, shared_table([0]), logit_rows=2)])
    tree = [Node(1, ROOT, Source.MODEL, 0.5), Node(2, ROOT, Source.MODEL, 0.5), Node(3, 1, Source.MODEL, 1)]

    layout = BatchLayout(runtime.engine.scheduler.schedule(AuxBatch(aux), 0, print), TreeBatch.of([tree, [], []]))

    assert layout.first_segment == 1
    assert layout.root_rows.tolist() == [5, 12, 17]
    assert (layout.end_logit_rows.tolist(), layout.root_logit_rows.tolist()) == ([6, 10, 10], [2, 9, 10])
    assert layout.num_logit_rows.tolist() == [4, 4, 0]


@pytest.mark.parametrize("is_behind", [False, True])
def test_accepted_tokens_past_an_end_token_are_not_committed(tiny, plain, is_behind):
    prompt = [5, 6]
    answer = plain.generate(prompt, endless(7))[0].token_ids
    assert answer[2] not in answer[:2]
    runtime = runtime_with(tiny, ScriptedDrafter([prompt + answer], ["perfect"]), draft_tokens=6, is_behind=is_behind)
    request = add(runtime, prompt, greedy(20, ignore_eos=True, stop_token_ids=[answer[2]]))
    outputs = [runtime.engine.step().tokens for _ in range(5)]
    assert [tokens[tokens != NO_TOKEN].tolist() for tokens in outputs if len(tokens)] == [answer[:1], answer[1:3]]
    assert (request.tokens, request.remaining) == (prompt + answer[:3], 0)
    assert_idle(runtime)


def test_a_fault_in_choosing_drafts_is_not_blamed_on_the_drafter(tiny, monkeypatch):
    monkeypatch.setattr(Budget, "choice", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        complete(runtime_with(tiny, draft="lookup"), [[5, 6]], [endless(5)])
