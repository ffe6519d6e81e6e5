"""The stages of a step, one at a time."""

import pytest

from paceline.backends.protocol import Segment, shared_table
from paceline.engine.aux_workload import AuxBatch
from paceline.engine.batch import BatchLayout, Drafts
from paceline.spec_decode import speculator
from paceline.spec_decode.tree import ROOT, Node, Source, TokenTree
from tests.engines import ScriptedDrafter, complete, endless, greedy, runtime_with


def add(runtime, prompt, params):
    (request,) = runtime.input_processor.create_requests(prompt, params)
    runtime.engine.add(request)
    return request


def test_the_layout_places_every_kind_of_row(tiny):
    runtime = runtime_with(tiny, draft="none", max_num_batched_tokens=12)
    drafted = add(runtime, [5, 6, 7], endless(9))
    add(runtime, [5, 6, 7, 8], endless(9, prompt_logprobs=0))
    add(runtime, [9] * 20, endless(9))
    aux = Segment([1, 2, 3], range(3), 3, shared_table([0]), logit_rows=2)
    tree = TokenTree([Node(1, ROOT, Source.MODEL, 0.5), Node(2, ROOT, Source.MODEL, 0.5), Node(3, 1, Source.MODEL, 1)])

    batch = runtime.engine.scheduler.schedule(AuxBatch([aux]))
    first, second, chunk = BatchLayout(batch, Drafts(trees={drafted.request_id: tree})).requests

    assert (first.segment_index, first.token_rows, first.draft_rows) == (1, range(3, 6), range(6, 9))
    assert [first.logits_after(node) for node in (ROOT, 0, 1, 2)] == [2, 3, 4, 5]
    assert first.rows_along([1, 2]) == [3, 4, 5, 7, 8]
    assert second.token_rows == range(9, 13)
    assert [*map(second.logits_of_prompt, range(3)), second.logits_after(ROOT)] == [6, 7, 8, 9]
    assert (chunk.token_rows, chunk.num_logit_rows) == (range(13, 18), 0)


def test_accepted_tokens_are_pending_until_they_are_emitted_and_those_past_a_stop_are_taken_back(tiny, plain):
    prompt = [5, 6]
    answer = plain.generate(prompt, endless(7))[0].token_ids
    assert answer[2] not in answer[:2]
    runtime = runtime_with(tiny, ScriptedDrafter([prompt + answer], ["perfect"]), draft_tokens=6)
    engine, request = runtime.engine, add(runtime, prompt, greedy(20, ignore_eos=True, stop_token_ids=[answer[2]]))

    batch = engine.scheduler.schedule(AuxBatch())
    result = engine.runner.execute(batch, engine.speculator.propose(batch))
    assert request.tokens == prompt
    accepted = engine.verifier.verify(result)
    assert (request.tokens, request.num_pending, request.output_state.remaining) == (prompt + answer, 7, 20)

    (output,) = engine.output_processor.emit(result, accepted).values()
    assert (output.token_ids, output.finish_reason) == (answer[:3], "stop")
    assert (request.tokens, request.num_pending) == (prompt + answer[:3], 0)
    assert request.kv.computed == request.kv.exact == 5


def test_a_fault_in_choosing_drafts_is_not_blamed_on_the_drafter(tiny, monkeypatch):
    monkeypatch.setattr(speculator, "choose_drafts", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        complete(runtime_with(tiny, draft="lookup"), [[5, 6]], [endless(5)])
