"""What every drafter must do."""

import math
import time
from typing import NamedTuple

import numpy as np
import pytest

from paceline.runner.latency_model import LatencyModel
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.drafters.dflash import DFlashDrafter
from paceline.spec_decode.drafters.draft_model import ModelDrafter
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from paceline.spec_decode.drafters.head import HeadDrafter
from paceline.spec_decode.drafters.history import History
from paceline.spec_decode.drafters.lookup import LookupDrafter
from paceline.spec_decode.drafters.merged import MergedDrafter
from paceline.spec_decode.drafters.translating import TranslatingDrafter
from paceline.spec_decode.policy.policies import FixedPolicy, Load
from paceline.spec_decode.protocol import HiddenStateSpan
from paceline.spec_decode.tree import TreeBatch
from tests.checkpoints import QWEN35, edited_copy, write_checkpoint, write_relabelled
from tests.engines import greedy, random_prompt, runtime_with
from tests.heads import add_mtp_layer, write_dflash, write_head
from tests.server.servers import Turnstile, eventually
from tests.spec_decode.remote.fleet import drafter_thread, target_of
from tests.spec_decode.trees import by_path, draft_batch

TEXT = [5, 6, 7, 8, 9] * 4


class FedHead(HeadDrafter):
    """Stands in for the target's passes: a token's hidden states are a function of the token."""

    def __init__(self, head):
        super().__init__(head, LatencyModel(1e-3, 1e-4), None, 4)
        self.texts = {}
        self.num_cached = 0  # How many tokens of a new request the target finds in its prefix cache.

    def observe(self, new_tokens):
        for request_id, token_ids in new_tokens.items():
            text = self.texts.setdefault(request_id, [])
            start = len(text) - 1 if text else self.num_cached
            text += token_ids
            states = self._model.backend.from_host(np.sin(np.outer(text[start:-1], range(64)), dtype=np.float32))
            span = HiddenStateSpan(request_id, text, start, range(len(text) - 1 - start), len(text))
            self.observe_hidden_states(self.combine_hidden_states([states] * len(self.aux_layers)), [span])

    def truncate(self, request_id, num_tokens):
        del self.texts.get(request_id, [])[num_tokens:]
        super().truncate(request_id, num_tokens)

    def release(self, request_id):
        self.texts.pop(request_id, None)
        super().release(request_id)


class FedEagle3(FedHead, Eagle3Drafter):
    pass


class FedDFlash(FedHead, DFlashDrafter):
    pass


class Subject(NamedTuple):
    """A drafter under test, with the model that computes its drafts and, if it is remote, that model's engine."""

    drafter: object
    model: object = None
    remote_engine: object = None


@pytest.fixture(
    params=["lookup", "history", "model", "merged", "remote", "head", "dflash", "mtp", "recurrent", "translating"]
)
def subject(request, tiny, tmp_path, patient_target):
    if request.param == "lookup":
        yield Subject(LookupDrafter())
    elif request.param == "history":
        yield Subject(LookupDrafter(History(1024)))
    elif request.param == "remote":
        with drafter_thread(tiny) as server, target_of(tiny, server.address, draft_mode="ordinary") as target:
            eventually(lambda: all(client.is_up for client in target.remote.clients))
            yield Subject(target.remote, server.runtime.models[0], server.runtime.engine)
    elif request.param == "head":
        eagle3_head = runtime_with(tiny, draft=write_head(tmp_path)).loaded.draft_head
        yield Subject(FedEagle3(eagle3_head), eagle3_head)
    elif request.param == "dflash":
        dflash_head = runtime_with(tiny, draft=write_dflash(tmp_path)).loaded.draft_head
        yield Subject(FedDFlash(dflash_head), dflash_head)
    elif request.param == "mtp":
        add_mtp_layer(write_checkpoint(tmp_path, **QWEN35), request.getfixturevalue("speculators"))
        mtp_layer = runtime_with(tmp_path, draft="mtp").loaded.draft_head
        yield Subject(FedEagle3(mtp_layer), mtp_layer)
    elif request.param == "recurrent":
        model = runtime_with(write_checkpoint(tmp_path, **QWEN35), draft="none").models[0]
        yield Subject(ModelDrafter(model, 258, LatencyModel(1e-3, 1e-4), max_num_batched_tokens=256), model)
    elif request.param == "translating":
        loaded = runtime_with(tiny, draft=write_relabelled(tiny, tmp_path / "relabelled")).loaded
        drafter = ModelDrafter(loaded.models[1], 258, LatencyModel(1e-3, 1e-4), max_num_batched_tokens=256)
        yield Subject(TranslatingDrafter(drafter, loaded.translation), loaded.models[1])
    else:
        model = runtime_with(tiny, draft="none").models[0]
        drafter = ModelDrafter(model, 258, LatencyModel(1e-3, 1e-4), max_num_batched_tokens=256)
        yield Subject(MergedDrafter(LookupDrafter(), drafter) if request.param == "merged" else drafter, model)


@pytest.fixture
def drafter(subject):
    return subject.drafter


def propose(drafter, request_ids, depth=4, deadline=math.inf):
    """As the engine does, it first announces the pass that prefills the prompts."""
    budget = FixedPolicy(6, LatencyModel(1e-3, 1e-4)).plan(Load(len(request_ids), len(request_ids), 100))
    batch = draft_batch(request_ids, RequestSampler(greedy(9), 0, TEXT, set(), 258), depth)
    drafter.predraft(batch, TreeBatch.empty(len(batch)), budget)
    return drafter.propose(batch, budget, deadline)


def paths(drafter, request_id):
    return list(by_path(propose(drafter, [request_id])))


@pytest.mark.parametrize("depth", [1, 3])
def test_each_request_gets_a_valid_tree(drafter, depth):
    drafter.observe(dict.fromkeys([1, 2, 3], TEXT))
    trees = propose(drafter, [1, 3], depth)
    assert trees.is_valid(258)
    assert len(trees) == 2
    assert all(1 <= max(map(len, by_path(trees, row))) <= depth for row in range(2))
    assert trees.sizes.tolist() == [len(by_path(trees, row)) for row in range(2)]


def test_a_draft_depends_on_the_text_and_not_on_how_it_came(drafter):
    drafter.observe({1: TEXT})
    accepted = max(paths(drafter, 1), key=len)[:2]
    drafter.observe({1: [*accepted, 5]})
    drafter.observe({2: [*TEXT, *accepted, 5]})
    assert best_node(drafter, 1) == best_node(drafter, 2)


@pytest.mark.parametrize(
    "subject", ["model", "merged", "head", "dflash", "mtp", "recurrent", "translating"], indirect=True
)
@pytest.mark.parametrize("num_passes", [0, 1])
def test_no_pass_begins_after_the_deadline(subject, num_passes, monkeypatch):
    """The clock is the test's own, and a first pass takes one second of it. Any later pass would deepen the tree."""
    subject.drafter.observe({1: random_prompt(9)})
    passes, expand = [], subject.model.expand
    with monkeypatch.context() as patch:
        patch.setattr(subject.model, "expand", lambda *arguments: passes.append(arguments) or expand(*arguments))
        patch.setattr(time, "monotonic", lambda: float(len(passes)))
        trees = propose(subject.drafter, [1], deadline=num_passes - 0.5)
    depth_of_a_pass = 4 if isinstance(subject.drafter, FedDFlash) else 1
    assert len(passes) == num_passes
    assert num_passes <= trees.depths.max(initial=0) <= num_passes * depth_of_a_pass


@pytest.mark.parametrize("subject", ["remote"], indirect=True)
@pytest.mark.parametrize("seconds", [0, 0.3])
def test_a_stalled_remote_drafter_is_awaited_until_the_deadline_and_no_longer(subject, seconds):
    """Without the deadline, `patient_target` would wait for 30 seconds."""
    subject.drafter.observe({1: TEXT})
    assert paths(subject.drafter, 1)
    subject.drafter.observe({1: [200, 201]})
    turnstile = Turnstile(subject.remote_engine)
    try:
        eventually(lambda: turnstile.is_holding)
        deadline = time.monotonic() + seconds
        assert propose(subject.drafter, [1], deadline=deadline).width == 0
        assert deadline <= time.monotonic() < deadline + 10
    finally:
        turnstile.open()


def test_release_frees_everything(subject):
    drafter, model, _ = subject
    drafter.observe({1: TEXT})
    assert paths(drafter, 1)
    assert model is None or model.allocator.pool.held > 0
    for request_id in 1, 1, 99:
        drafter.release(request_id)
    eventually(lambda: model is None or model.allocator.pool.held == 0)


def test_a_released_text_leaves_no_trace_in_later_drafts(drafter):
    drafter.observe({1: TEXT})
    assert paths(drafter, 1)
    drafter.release(1)
    first_tokens = []
    for request_id in 1, 2:
        drafter.observe({request_id: [5, 30, 5]})
        first_tokens.append([path for path in paths(drafter, request_id) if len(path) == 1])
    assert first_tokens[0] == first_tokens[1]


def best_node(drafter, request_id):
    """Returns the likeliest first token and its confidence, in which any wrong KV or position would show."""
    tree = {}
    eventually(lambda: tree.update(by_path(propose(drafter, [request_id]))) or tree)  # a remote drafter prefills first
    confidence, token = max((confidence, path[0]) for path, (_, confidence) in tree.items() if len(path) == 1)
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
        drafter.observe({1: text})
        draft = best_node(drafter, 1)
        release_all()
        return draft

    abandoned = [*TEXT, *random_prompt(20), 41, 5, 6, 99, 5]
    replacement = [40, 41, 5, 6]
    draft_of_abandoned = fresh_draft(abandoned)
    for num_kept in len(TEXT), 32, 33, 41:  # Inside a cached page, on either side of its end, and past it.
        expected = fresh_draft(abandoned[:num_kept] + replacement)
        drafter.observe({1: TEXT})
        drafter.observe({1: abandoned[len(TEXT) :]})
        for request_id, num_tokens in (99, 3), (1, len(abandoned)), (1, 999):
            drafter.truncate(request_id, num_tokens)
        assert best_node(drafter, 1) == draft_of_abandoned

        drafter.truncate(1, num_kept)
        drafter.observe({1: replacement})
        assert best_node(drafter, 1) == expected

        if isinstance(drafter, FedHead):
            drafter.num_cached = 32
        drafter.observe({2: abandoned})  # It finds the pages that the first request left in the prefix cache.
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
    drafter = ModelDrafter(model, 258, LatencyModel(1e-3, 1e-4), context_ratio, max_num_batched_tokens=256)
    output = random_prompt(45)
    positions, run = [], model.run
    monkeypatch.setattr(model, "run", lambda segments: positions.extend(segments.positions) or run(segments))
    for num_output in 15, 45:  # The longer output overflows the window.
        drafter.observe({1: TEXT})
        drafter.observe({1: output[:num_output]})
        best_node(drafter, 1)
        drafter.truncate(1, len(TEXT) + 9)
        positions.clear()
        draft = best_node(drafter, 1)
        assert min(positions) == (context_ratio * len(TEXT) + 8 if num_output == 15 else 0)
        drafter.observe({2: TEXT})
        drafter.observe({2: output[:9]})
        assert draft == best_node(drafter, 2)
        for request_id in 1, 2:
            drafter.release(request_id)
        assert model.allocator.pool.held == 0
