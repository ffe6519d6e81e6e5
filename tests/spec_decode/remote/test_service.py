"""The drafter's engine, stepped by hand, against a target that is played by the test."""

import random
import time
from contextlib import closing
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.draft_service import sessions as sessions
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.sampling import sampler_to_wire
from paceline.spec_decode.remote.sockets import Connection
from tests.engines import endless, greedy, random_prompt
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import drafter_thread, drafting_runtime, target_of, wait_until_drafting
from tests.spec_decode.trees import by_path

GREEDY = sampler_to_wire(RequestSampler(greedy(9), 0, [], set(), 258), 258)
PAGE_BYTES = 12288


class Bench:
    def __init__(self, model, free_rows=1, **options):
        self.runtime, self.listener = drafting_runtime(model, draft="none", **options)
        self.sessions, self.pool = self.runtime.service.sessions, self.runtime.engine.runner.allocator.pool
        cost = self.runtime.service.latency_model
        cost.floor_seconds, cost.row_seconds, cost.slot_share = 1e-3, 1e-3 / free_rows, 0
        cost.fixed_share, cost.knee, cost.slot_row_seconds = 0.0, 8.0, 0.0
        cost.observe = lambda *measured: None
        self.context = zmq.Context()
        self.connection = Connection(self.context, self.listener.address, None)
        self.hello = wire.Hello(self.runtime.input_processor.tokenizer.fingerprint, 258, wire.VERSION)
        self.updates, self.round = [], 0
        self.ask(self.hello, wire.Welcome)

    def close(self):
        self.connection.close()
        self.context.term()
        self.listener.close()

    def step(self):
        self.updates += self.runtime.text_engine.step()

    def expect(self, kind):
        found = []

        def has_come():
            for _ in range(20):
                self.step()
                for frame in self.connection.receive():
                    message = wire.decode_for_target(frame)
                    if isinstance(message, kind) and getattr(message, "round", self.round) == self.round:
                        found.append(message)
                        return True
            return False

        eventually(has_come)
        return found[0]

    def ask(self, message, kind):
        self.connection.send(message)
        return self.expect(kind)

    def open(self, request, prompt):
        self.connection.send(wire.OpenSession(request, prompt, [], GREEDY, 1.0, 0.0))

    def order(self, start, tokens=(), nodes=(), request=0, is_predraft=False, depth=4):
        self.round += 1
        terms = self.round, is_predraft, 60.0, 16, depth, 0.0, bytes(4 * (depth + 1))
        trees = wire.pack_trees(TreeBatch.of([nodes]))
        return wire.ArrayRequest(*terms, [request], [start], [list(tokens)], [depth], [1.0], trees)

    def best_path(self, order):
        tree = by_path(wire.unpack_trees(self.ask(order, wire.ArrayReply).trees, 1, 258))
        path = ()
        while best := [child for child, (source, _) in tree.items() if child[:-1] == path and source == Source.MODEL]:
            (path,) = best
        return list(path)


@pytest.fixture
def bench(tiny):
    with closing(Bench(tiny)) as made:
        yield made


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_after_any_rollback_the_draft_is_the_models_own_continuation(bench, plain, is_asynchronous):
    backend = bench.runtime.engine.runner.backend
    backend.traits = replace(backend.traits, is_asynchronous=is_asynchronous)
    dice, text = random.Random(0), random_prompt(20)
    bench.open(0, text)
    new = []
    for _ in range(40):
        order = bench.order(len(text), new)
        text = text + new
        truth = plain.generate(text, endless(5))[0].token_ids
        path = bench.best_path(order)
        assert path
        assert path == truth[: len(path)]
        if dice.random() < 0.5:
            bench.ask(bench.order(len(text), is_predraft=True), wire.ArrayReply)
        new = truth[: dice.randrange(5)] + dice.choice([[], [dice.randrange(258)]])
    assert bench.sessions.counts.rollbacks > 5
    bench.connection.send(wire.CloseSession(0))
    eventually(lambda: bench.step() or not bench.pool.held)


@pytest.mark.parametrize("fairness", [1, 3, 10])
def test_local_requests_get_a_step_after_k_for_drafts(tiny, fairness):
    with closing(Bench(tiny, fairness=fairness)) as bench:
        bench.open(0, random_prompt(230))  # prefilled four rows at a time, so there is draft work for every step
        eventually(lambda: bench.step() or bench.sessions.open_requests)
        bench.runtime.text_engine.add(bench.runtime.input_processor.create_requests([5], endless(200))[0])
        bench.runtime.service.latency_model.rows_within = lambda seconds: 0  # no row is free
        tokens_by_step = []
        for _ in range(4 * (fairness + 1)):
            bench.step()
            tokens_by_step.append(len(bench.updates))
        assert tokens_by_step == [step // (fairness + 1) for step in range(1, len(tokens_by_step) + 1)]


def test_free_rows_go_to_local_requests_whose_tokens_do_not_change(tiny, plain):
    with closing(Bench(tiny, free_rows=40)) as bench:
        bench.open(0, [7, 8, 9])
        bench.connection.send(bench.order(3, depth=16, is_predraft=True))
        eventually(lambda: bench.step() or bench.sessions.draft_scheduler.jobs)
        bench.runtime.text_engine.add(bench.runtime.input_processor.create_requests(random_prompt(9), endless(20))[0])
        bench.step()
        assert bench.sessions.counts.steps["shared"] == len(bench.updates) == 1
        eventually(lambda: bench.step() or bench.updates[-1].is_last)
        tokens = [token for update in bench.updates for token in update.token_ids]
        assert tokens == plain.generate(random_prompt(9), endless(20))[0].token_ids


def test_local_prompts_are_prefilled_in_small_chunks_only_while_targets_are_about(tiny, monkeypatch):
    with closing(Bench(tiny, free_rows=4)) as bench:
        monkeypatch.setattr("paceline.draft_service.service._LULL_SECONDS", 600)
        for seed, expected in (0, 200), (1, 9):
            (sequence,) = bench.runtime.input_processor.create_requests(random_prompt(200, seed), endless(2))
            bench.runtime.text_engine.add(sequence)
            bench.step()
            assert sequence.kv.computed == expected
            bench.open(0, [7])
            bench.best_path(bench.order(1))


def test_local_requests_come_first_for_memory(tiny, plain):
    with closing(Bench(tiny, kv_cache_memory_bytes=10 * PAGE_BYTES)) as bench:
        bench.open(0, random_prompt(100))
        bench.open(1, random_prompt(100, 1))
        assert bench.expect(wire.Declined) == wire.Declined(1, "overloaded")
        bench.runtime.text_engine.add(
            bench.runtime.input_processor.create_requests(random_prompt(30, 2), endless(100))[0]
        )
        assert bench.expect(wire.Declined) == wire.Declined(0, "overloaded")
        eventually(lambda: bench.step() or bench.updates[-1].is_last)
        assert (bench.runtime.engine.scheduler.preemptions, bench.pool.held) == (0, 0)


def test_a_target_that_cancels_every_predraft_still_hears_that_a_prefill_has_ended(bench):
    """Its passes are as short as the drafter's, and a pre-draft takes at least two."""
    bench.open(0, random_prompt(70))
    eventually(lambda: bench.step() or bench.sessions.open_requests)
    (identity,) = bench.sessions.targets
    # Through the socket, the order could arrive after the prefill's last step.
    bench.sessions._handle(identity, bench.order(70), time.monotonic())
    assert bench.expect(wire.ArrayReply).prefilling == [0]
    eventually(lambda: bench.step() or not bench.sessions.prefilling)
    for start in range(70, 73):
        bench.sessions._handle(identity, bench.order(start, [5], is_predraft=True), time.monotonic())
        bench.step()
    bench.listener.send(identity, last := wire.Refusal("the end of the test"))
    messages = []
    eventually(lambda: messages.extend(map(wire.decode_for_target, bench.connection.receive())) or last in messages)
    replies = [message for message in messages if isinstance(message, wire.ArrayReply)]
    assert [(reply.prefilling, reply.request_ids) for reply in replies] == [([], [0])]


def test_a_target_of_a_later_version_is_welcomed_in_ours(bench):
    assert bench.ask(msgspec.structs.replace(bench.hello, version=3), wire.Welcome).version == 2


def test_lost_state_is_asked_for_again(bench, monkeypatch):
    assert bench.ask(bench.order(5), wire.Declined) == wire.Declined(0, "unknown")
    bench.open(0, [7, 8])
    assert bench.ask(bench.order(3, [9]), wire.Declined) == wire.Declined(0, "unknown")  # a delta went missing
    bench.open(0, [7, 8])
    bench.best_path(bench.order(2))
    monkeypatch.setattr(sessions, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(sessions, "SWEEP_SECONDS", 0)
    eventually(lambda: bench.step() or not bench.pool.held)
    assert bench.sessions.counts.ended["expired"] == 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda bench: wire.OpenSession(1, [258], [], GREEDY, None, 0.0), "out of range"),
        (lambda bench: wire.OpenSession(1, [], [], GREEDY, None, 0.0), "malformed"),
        (lambda bench: wire.OpenSession(1, [1], [], msgspec.structs.replace(GREEDY, top_p=7.0), None, 0.0), "top_p"),
        (lambda bench: bench.order(1, [300]), "out of range"),
        (lambda bench: bench.order(1, nodes=[Node(1, 4, Source.MODEL, 0.5)]), "token tree"),
        (lambda bench: msgspec.structs.replace(bench.order(1), request_ids=[0, 0]), "twice"),
        (lambda bench: msgspec.structs.replace(bench.order(1), weights=[]), "differ in length"),
        (lambda bench: msgspec.structs.replace(bench.order(1), row_costs=b"abc"), "row costs"),
        (lambda bench: msgspec.structs.replace(bench.order(1), row_costs=b"\xff" * 4), "row cost is out of range"),
        (
            lambda bench: msgspec.structs.replace(bench.order(1), trees=wire.PackedTrees(9, b"", b"", b"", b"")),
            "9 nodes",
        ),
        (lambda bench: msgspec.structs.replace(bench.order(1), seconds=float("nan")), "malformed"),
        (lambda bench: wire.Status(1), "malformed"),
    ],
)
def test_a_target_that_breaks_the_protocol_is_told_why_and_forgotten(bench, make, reason):
    bench.open(0, [7])
    assert reason in bench.ask(make(bench), wire.Refusal).reason
    assert (bench.sessions.targets, bench.pool.held) == ({}, 0)
    assert "before the handshake" in bench.ask(wire.CloseSession(0), wire.Refusal).reason


def test_no_series_of_well_formed_messages_harms_the_engine(tiny):
    tokens, amounts = st.lists(st.integers(0, 299), max_size=70), st.sampled_from([0.0, 1e-9, 0.3, 1.0, 1e9])
    requests = st.integers(0, 2)

    @st.composite
    def trees(draw):
        parents = draw(st.lists(st.integers(0, 99), max_size=12))
        sources, confidences = st.sampled_from(Source), st.sampled_from([0.0, 0.5, 1.0])
        return [
            Node(250 + 4 * index, parent % (index + 1) - 1, draw(sources), draw(confidences))
            for index, parent in enumerate(parents)
        ]

    @settings(max_examples=120)
    @given(st.data())
    def check(data):
        def item(request):
            held = bench.sessions.targets[identity].sessions.get(request)
            grown = held and held.context.grown
            paths = [(), *(by_path(grown.trees.growth.trees(), grown.row) if grown else ())]
            drafted = list(paths[data.draw(st.integers(0, 99)) % len(paths)])
            new = st.tuples(st.booleans(), tokens).map(lambda pair: drafted if pair[0] else pair[1])
            parts = (
                st.just(request),
                st.just(len(held.tokens) if held else 0),
                new,
                st.integers(0, 99),
                amounts,
                trees(),
            )
            return data.draw(st.tuples(*parts))

        hello = msgspec.structs.replace(bench.hello, vocab_size=300)
        bench.sessions._handle(identity, hello, 0.0)
        for _ in range(data.draw(st.integers(1, 10))):
            if data.draw(st.integers(0, 2)) == 0:
                ratios = st.sampled_from([None, 1e-9, 1.0])
                parts = requests, tokens.filter(bool), tokens, st.just(GREEDY), ratios, amounts
                message = data.draw(
                    st.one_of(st.builds(wire.OpenSession, *parts), st.builds(wire.CloseSession, requests))
                )
            else:
                items = [item(request) for request in data.draw(st.sets(requests, min_size=1))]
                *columns, nodes = map(list, zip(*items, strict=True))
                terms = data.draw(st.tuples(st.booleans(), amounts, st.integers(0, 64), st.integers(1, 64), amounts))
                costs = wire.pack_costs(np.array(data.draw(st.lists(amounts, min_size=1))))
                message = wire.ArrayRequest(1, *terms, costs, *columns, wire.pack_trees(TreeBatch.of(nodes)))
            bench.sessions._handle(identity, wire.decode_for_drafter(wire.encode(message)), time.monotonic())
            for _ in range(data.draw(st.integers(0, 12))):
                bench.step()
        bench.sessions._handle(identity, bench.hello, 0.0)
        assert (bench.pool.held, bench.sessions.open_requests) == (0, 0)
        for frame in bench.connection.receive():
            assert not isinstance(wire.decode_for_target(frame), wire.Refusal)

    with closing(Bench(tiny, free_rows=8, kv_cache_memory_bytes=14 * PAGE_BYTES)) as bench:
        (identity,) = bench.sessions.targets
        check()


@pytest.mark.usefixtures("patient_target")
@pytest.mark.parametrize("method", ["begin", "wait"])
def test_a_fault_in_the_service_ends_only_drafting(tiny, plain, caplog, method):
    with drafter_thread(tiny) as drafter, target_of(tiny, drafter.address) as target:
        wait_until_drafting(target, plain)
        (request,) = target.input_processor.create_requests(random_prompt(20), endless(200))
        target.engine.add(request)
        eventually(lambda: target.engine.step() and drafter.sessions.open_requests)
        setattr(drafter.runtime.service, method, None)
        eventually(lambda: "the draft service failed" in caplog.text)
        assert drafter.complete().is_success
        drafter.wait_until_idle()
