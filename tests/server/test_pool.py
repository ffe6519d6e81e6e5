"""Which models are loaded and unloaded, and when. The models are made up, so that a test decides how long all takes."""

import asyncio
import random
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from paceline.errors import ModelError
from paceline.hosting.messages import Failed, NeedsRoom
from paceline.server import slot as slot_module
from paceline.server.errors import ApiError
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import Loaded, Slot


async def settle(turns=60):
    for _ in range(turns):
        await asyncio.sleep(0)


class Machine:
    """Has room for `memory` units, of which each model takes its size."""

    def __init__(self, sizes, memory=100, max_loaded=None, **settings):
        self.sizes, self.memory, self.max_loaded = sizes, memory, max_loaded
        self.services, self.broken, self.loads = {}, set(), []
        front, pool = Front(ServerOptions()), Pool(max_loaded)
        self.slots = {
            name: Slot(ModelEntry((name,), name, {}), self._opener(name), front, pool, **settings) for name in sizes
        }

    def _opener(self, name):
        @asynccontextmanager
        async def opened(metrics, make_room):
            self.loads.append(name)
            if name in self.broken:
                raise ModelError("it is damaged")
            await make_room(NeedsRoom(False))
            while sum(self.sizes[one] for one in [name, *self.services]) > self.memory:
                await make_room(NeedsRoom(True))
            self.services[name] = service = MadeUpService()
            assert len(self.services) <= (self.max_loaded or len(self.sizes))
            await settle(3)
            try:
                yield Loaded(service)
            finally:
                await settle(3)
                del self.services[name]

        return opened

    def ask(self, name):
        """Returns the task of a request, which ends once its `finish` is set or its client has set `leave`."""
        finish, leave = asyncio.Event(), asyncio.Event()
        scope = {"type": "http", "path": "/ask", "state": {"finish": finish}}

        async def run():
            await (await self.slots[name].respond(Request(scope, leave.wait)))(scope, leave.wait, None)

        return SimpleNamespace(task=asyncio.create_task(run()), finish=finish.set, leave=leave.set)

    async def use(self, *names):
        for name in names:
            (request := self.ask(name)).finish()
            await request.task


class MadeUpService:
    max_model_len = 8

    def __init__(self):
        self.handlers, self.death, self.num_running, self.is_gone = {"/ask": self._ask}, asyncio.Event(), 0, False

    async def _ask(self, http_request):
        self.num_running += 1
        await http_request.state.finish.wait()
        self.num_running -= 1
        assert not self.is_gone, "the model was unloaded under an open request"
        return lambda *_: asyncio.sleep(0)

    async def wait_for_failure(self):
        await self.death.wait()
        return Failed()

    def fail_all(self, reason):
        self.is_gone = True


@pytest.fixture(autouse=True)
def _no_collections(monkeypatch):
    monkeypatch.setattr(slot_module, "gc", SimpleNamespace(collect=int))  # Here it would walk all of pytest's objects.


@pytest.fixture
def run():
    return lambda scenario: asyncio.run(asyncio.wait_for(scenario(), 60))


@pytest.mark.parametrize("limit", [{"max_loaded": 2}, {"memory": 2}])
def test_the_model_that_was_used_longest_ago_gives_way(run, limit):
    async def scenario():
        machine = Machine(dict.fromkeys("abc", 1), **limit)
        await machine.use(*"abac")
        assert (machine.loads, set(machine.services)) == ([*"abc"], {*"ac"})

    run(scenario)


def test_a_large_model_unloads_only_as_many_as_it_must(run):
    async def scenario():
        machine = Machine({"a": 1, "b": 1, "c": 1, "large": 2}, memory=3)
        await machine.use(*"abc", "large")
        assert set(machine.services) == {"c", "large"}

    run(scenario)


def test_a_waiting_request_is_not_starved_by_a_model_that_is_never_idle(run):
    async def scenario():
        machine = Machine(dict.fromkeys("ab", 1), max_loaded=1)
        requests = []
        for name in "aba":
            requests.append(machine.ask(name))
            await settle()
        first, waiting, later = requests
        assert machine.services["a"].num_running == 1
        first.finish()
        waiting.finish()
        await waiting.task
        later.finish()
        await asyncio.gather(first.task, later.task)
        assert machine.loads == [*"aba"]

    run(scenario)


def test_a_held_model_serves_again_if_another_becomes_idle_first(run):
    async def scenario():
        machine = Machine(dict.fromkeys("abc", 1), max_loaded=2)
        requests = []
        for name in "abca":
            requests.append(machine.ask(name))
            await settle()
        requests[1].finish()
        await settle()
        assert {name: one.num_running for name, one in machine.services.items()} == {"a": 2, "c": 1}

    run(scenario)


def test_no_model_is_held_or_unloaded_for_a_client_that_has_left(run):
    async def scenario():
        machine = Machine(dict.fromkeys("ab", 1), max_loaded=1)
        requests = []
        for name in "aba":
            requests.append(machine.ask(name))
            await settle()
        requests[1].leave()
        await settle()
        assert (requests[1].task.exception().status, machine.services["a"].num_running) == (499, 2)
        for request in requests:
            request.finish()
        await settle()
        assert set(machine.services) == {"a"}
        await machine.use("b")  # It has not failed, so it loads at once.

    run(scenario)


def test_a_broken_model_fails_alone_unloads_no_other_and_is_tried_again_later(run, monkeypatch):
    async def scenario():
        machine = Machine(dict.fromkeys("ab", 1), max_loaded=1)
        machine.broken.add("b")
        await machine.use("a")
        for _ in range(2):
            with pytest.raises(ApiError, match="'b' could not be loaded: it is damaged") as caught:
                await machine.use("b")
        assert (caught.value.status, machine.loads, set(machine.services)) == (503, [*"ab"], {"a"})
        machine.broken.clear()
        now = slot_module.time.monotonic() + slot_module.RETRY_SECONDS
        monkeypatch.setattr(slot_module, "time", SimpleNamespace(monotonic=lambda: now))
        await machine.use("b")
        machine.services["b"].death.set()
        await settle()
        await machine.use("b")  # One that has died is loaded again at once.
        assert machine.loads == [*"abbb"]

    run(scenario)


def test_only_a_model_with_no_open_request_is_unloaded_for_being_idle(run):
    async def scenario():
        machine = Machine(dict.fromkeys("ab", 1), idle_seconds=0)
        request = machine.ask("a")
        await machine.use("b")
        await machine.slots["b"].wait_until_unloaded()
        assert set(machine.services) == {"a"}
        request.finish()
        await request.task
        await machine.slots["a"].wait_until_unloaded()
        assert not machine.services

    run(scenario)


@pytest.mark.parametrize("seed", range(12))
def test_in_random_traffic_every_request_that_stays_is_answered(run, seed):
    async def client(machine, dice, outcomes):
        for _ in range(20):
            request = machine.ask(dice.choice("abcde"))
            await settle(dice.randrange(40))
            if leaves := dice.random() < 0.2:
                request.leave()
            request.finish()
            try:
                await request.task
                outcomes["answered"] += 1
            except ApiError as error:
                outcomes[leaves, error.status] += 1

    async def scenario():
        dice, outcomes = random.Random(seed), Counter()
        sizes = {name: dice.randint(1, 3) for name in "abcde"}
        machine = Machine(sizes, dice.randint(3, 6), dice.choice([1, 2, None]), idle_seconds=dice.choice([0, None]))
        await asyncio.gather(*(client(machine, dice, outcomes) for _ in range(6)))
        assert outcomes.keys() == {"answered", (True, 499)}
        await asyncio.gather(*(slot.close("the end") for slot in machine.slots.values()))
        assert not machine.services

    run(scenario)
