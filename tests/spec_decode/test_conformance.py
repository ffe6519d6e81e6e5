"""What every drafter must do."""

import math
import time
from typing import NamedTuple

import numpy as np
import pytest

from paceline.backends.segments import ROOT
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.drafters.merged import MergedDrafter
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.policy.policies import FixedPolicy, Load
from paceline.spec_decode.protocol import DraftRequest, HiddenStateSpan
from tests.checkpoints import edited_copy
from tests.engines import greedy, random_prompt, runtime_with
from tests.heads import write_head
from tests.server.servers import Turnstile, eventually
from tests.spec_decode.remote.fleet import drafter_thread, target_of

TEXT = [5, 6, 7, 8, 9] * 4


class FedHead(Eagle3Drafter):
    """Stands in for the target's passes: a token's hidden states are a function of the token."""

    def __init__(self, head):
        super().__init__(head, LatencyModel(1e-3, 1e-4), None, 4)
        self.texts = {}
        self.num_cached = 0  # How many tokens of a new request the target finds in its prefix cache.

    def observe(self, request_id, token_ids):
        text = self.texts.setdefault(request_id, [])
        start = len(text) - 1 if text else self.num_cached
        text += token_ids
        hidden_states = self._model.backend.from_host(np.sin(np.outer(text[start:-1], range(64)), dtype=np.float32))
        self.observe_hidden_states(
            [hidden_states] * 3, [HiddenStateSpan(request_id, text, start, len(text) - 1 - start, len(text))]
        )

    def truncate(self, request_id, num_tokens):
        del self.texts.get(request_id, [])[num_tokens:]
        super().truncate(request_id, num_tokens)

    def release(self, request_id):
        self.texts.pop(request_id, None)
        super().release(request_id)


class Subject(NamedTuple):
    """A drafter under test, with the model that computes its drafts and, if it is remote, that model's engine."""

    drafter: object
    model: object = None
    remote_engine: object = None


@pytest.fixture(params=["lookup", "model", "merged", "remote", "head"])
def subject(request, tiny, tmp_path, patient_target):
    if request.param == "lookup":
        yield Subject(LookupDrafter())
    elif request.param == "remote":
        with drafter_thread(tiny) as server, target_of(tiny, server.address, draft_mode="ordinary") as target:
            eventually(lambda: all(client.is_up for client in target.remote.clients))
            yield Subject(target.remote, server.runtime.models[0], server.runtime.engine)
    elif request.param == "head":
        eagle3_head = runtime_with(tiny, draft=write_head(tmp_path)).loaded.eagle3
        yield Subject(FedHead(eagle3_head), eagle3_head)
    else:
        model = runtime_with(tiny, draft="none").models[0]
        drafter = ModelDrafter(model, 258, LatencyModel(1e-3, 1e-4))
        yield Subject(MergedDrafter(LookupDrafter(), drafter) if request.param == "merged" else drafter, model)


@pytest.fixture
def drafter(subject):
    return subject.drafter


def submit(drafter, request_ids, depth=4):
    """As the engine does, it first announces the pass that prefills the prompts."""
    sampler = RequestSampler(greedy(9), 0, TEXT, set(), 258)
    budget = FixedPolicy(6, LatencyModel(1e-3, 1e-4)).plan(Load(len(request_ids), len(request_ids), 100))
    requests = [DraftRequest(request_id, sampler, depth) for request_id in request_ids]
    drafter.predraft(requests, {}, budget)
    drafter.submit(requests, budget)


def paths(drafter, request_id):
    submit(drafter, [request_id])
    tree = drafter.collect(math.inf)[request_id]
    return [tree.path_tokens(node) for node in range(len(tree))]


@pytest.mark.parametrize("depth", [1, 3])
def test_submitted_requests_get_valid_trees_once(drafter, depth):
    for request_id in 1, 2, 3:
        drafter.observe(request_id, TEXT)
    submit(drafter, [2])
    submit(drafter, [1, 3], depth)
    trees = drafter.collect(math.inf)
    assert set(trees) == {1, 3}
    assert all(tree.is_valid(258) and 1 <= max(tree.depths()) <= depth for tree in trees.values())
    assert drafter.collect(math.inf) == {}


def test_a_draft_depends_on_the_text_and_not_on_how_it_came(drafter):
    drafter.observe(1, TEXT)
    accepted = max(paths(drafter, 1), key=len)[:2]
    drafter.observe(1, [*accepted, 5])
    drafter.observe(2, [*TEXT, *accepted, 5])
    expected = [path for path in paths(drafter, 2) if len(path) == 1]
    for _ in range(2):
        assert [path for path in paths(drafter, 1) if len(path) == 1] == expected


@pytest.mark.parametrize("subject", ["model", "merged", "head"], indirect=True)
@pytest.mark.parametrize("num_passes", [0, 1])
def test_no_pass_begins_after_the_deadline(subject, num_passes, monkeypatch):
    """The clock is the test's own, and each forward pass takes one second of it."""
    subject.drafter.observe(1, TEXT)
    submit(subject.drafter, [1])
    passes, forward = [], subject.model.forward
    with monkeypatch.context() as patch:
        patch.setattr(subject.model, "forward", lambda *arguments: passes.append(arguments) or forward(*arguments))
        patch.setattr(time, "monotonic", lambda: float(len(passes)))
        trees = subject.drafter.collect(deadline=num_passes - 0.5)
    assert len(passes) == num_passes
    assert num_passes == 0 or trees[1].is_valid(258)


@pytest.mark.parametrize("subject", ["remote"], indirect=True)
@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_stalled_remote_drafter_is_awaited_until_the_deadline_and_no_longer(subject, seconds):
    """Without the deadline, `patient_target` would wait for 30 seconds."""
    subject.drafter.observe(1, TEXT)
    assert paths(subject.drafter, 1)
    subject.drafter.observe(1, [200, 201])
    turnstile = Turnstile(subject.remote_engine)
    try:
        eventually(lambda: turnstile.is_holding)
        submit(subject.drafter, [1])
        deadline = time.monotonic() + seconds
        assert subject.drafter.collect(deadline) == {}
        assert deadline <= time.monotonic() < deadline + 10
    finally:
        turnstile.open()


def test_release_frees_everything_even_with_a_submission_open(subject):
    drafter, model, _ = subject
    drafter.observe(1, TEXT)
    assert paths(drafter, 1)
    assert model is None or model.allocator.pool.held > 0
    submit(drafter, [1])
    for request_id in 1, 1, 99:
        drafter.release(request_id)
    assert drafter.collect(math.inf) == {}
    eventually(lambda: model is None or model.allocator.pool.held == 0)


def test_a_released_text_leaves_no_trace_in_later_drafts(drafter):
    drafter.observe(1, TEXT)
    assert paths(drafter, 1)
    drafter.release(1)
    first_tokens = []
    for request_id in 1, 2:
        drafter.observe(request_id, [5, 30, 5])
        first_tokens.append([path for path in paths(drafter, request_id) if len(path) == 1])
    assert first_tokens[0] == first_tokens[1]


def best_node(drafter, request_id):
    """Returns the likeliest first token and its confidence, in which any wrong KV or position would show."""
    trees = {}

    def has_draft():  # A remote drafter has none until its prefill ends.
        submit(drafter, [request_id])
        trees.update(drafter.collect(math.inf))
        return trees

    eventually(has_draft)
    confidence, token = max((node.confidence, node.token) for node in trees[request_id].nodes if node.parent == ROOT)
    return token, confidence


def test_truncated_tokens_leave_no_trace_and_cached_pages_stay_intact(subject):
    drafter, model, _ = subject

    def release_all():
        for request_id in 1, 2:
            drafter.release(request_id)
        if model:
            eventually(lambda: model.allocator.pool.held == 0)
            model.allocator.drop_cache()

    def fresh_draft(text):
        drafter.observe(1, text)
        draft = best_node(drafter, 1)
        release_all()
        return draft

    abandoned = [*TEXT, *random_prompt(20), 41, 5, 6, 99, 5]
    replacement = [40, 41, 5, 6]
    draft_of_abandoned = fresh_draft(abandoned)
    for num_kept in len(TEXT), 32, 33, 41:  # Inside a cached page, on either side of its end, and past it.
        expected = fresh_draft(abandoned[:num_kept] + replacement)
        drafter.observe(1, TEXT)
        drafter.observe(1, abandoned[len(TEXT) :])
        for request_id, num_tokens in (99, 3), (1, len(abandoned)), (1, 999):
            drafter.truncate(request_id, num_tokens)
        assert best_node(drafter, 1) == draft_of_abandoned

        drafter.truncate(1, num_kept)
        drafter.observe(1, replacement)
        assert best_node(drafter, 1) == expected

        if isinstance(drafter, FedHead):
            drafter.num_cached = 32
        drafter.observe(2, abandoned)  # It finds the pages that the first request left in the prefix cache.
        assert best_node(drafter, 2) == draft_of_abandoned
        if isinstance(drafter, FedHead):
            drafter.num_cached = 0
        release_all()


@pytest.mark.parametrize("context_ratio", [1.0, 0.5])
def test_a_truncated_draft_model_keeps_its_valid_kv_and_regains_what_left_its_window(
    tiny, tmp_path, context_ratio, monkeypatch
):
    short = edited_copy(tiny, tmp_path / "short", max_position_embeddings=64)
    model = runtime_with(short, draft="none", enable_prefix_caching=False).models[0]
    drafter = ModelDrafter(model, 258, LatencyModel(1e-3, 1e-4), context_ratio)
    output = random_prompt(45)
    positions, forward = [], model.forward
    monkeypatch.setattr(model, "forward", lambda segments: positions.extend(segments[0].positions) or forward(segments))
    for num_output in 15, 45:  # The longer output overflows the window.
        drafter.observe(1, TEXT)
        drafter.observe(1, output[:num_output])
        best_node(drafter, 1)
        drafter.truncate(1, len(TEXT) + 9)
        positions.clear()
        draft = best_node(drafter, 1)
        assert min(positions) == (context_ratio * len(TEXT) + 8 if num_output == 15 else 0)
        drafter.observe(2, TEXT)
        drafter.observe(2, output[:9])
        assert draft == best_node(drafter, 2)
        for request_id in 1, 2:
            drafter.release(request_id)
        assert model.allocator.pool.held == 0
