"""Engines and scripted drafters for tests."""

import random
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

from paceline import LLM, SamplingParams
from paceline import build as builder
from paceline.backends.host import HostBackend
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import ROOT
from paceline.build import new_backend as real_new_backend
from paceline.config import EngineOptions
from paceline.kv_cache.hybrid import HybridAllocator
from paceline.spec_decode.protocol import Drafter

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A second thread would mostly spin, on the core that another test worker needs.
DEFAULT_OPTIONS = {"quiet": True, "threads": 1}
# What the log says when a ScriptedDrafter is in the mood "dead" or "malformed".
DEAD = "the drafter is gone"
MALFORMED = "not a valid token tree"


def load(model, **options):
    return LLM(model, **DEFAULT_OPTIONS | options)


def load_self_drafting(model, quantization="none", **options):
    """Nearly every draft is accepted, so a limit that is swept lands on every position of a run."""
    return load(
        model, draft=model, draft_tokens=6, quantization=quantization, draft_quantization=quantization, **options
    )


def runtime_with(model, drafter=None, *, is_behind=False, **options):
    """With `is_behind`, the engine takes a CPU for a GPU, and so runs one round behind it."""
    traits = replace(HostBackend.traits, is_asynchronous=is_behind)

    def new_backend(*arguments):
        backend = real_new_backend(*arguments)
        backend.traits = traits
        return backend

    with mock.patch.object(builder, "new_backend", new_backend) if is_behind else nullcontext():
        return builder.build(str(model), EngineOptions(**DEFAULT_OPTIONS | options), drafter)


def greedy(max_tokens, **settings):
    return SamplingParams(**{"max_tokens": max_tokens, "temperature": 0} | settings)


def endless(max_tokens, **settings):
    return greedy(max_tokens, ignore_eos=True, **settings)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(2, 258), k=length)


def outcome(result):
    return result.text, result.token_ids, result.finish_reason, result.stop_reason, result.logprobs


def complete(runtime, prompts, params):
    requests = [
        runtime.input_processor.create_requests(prompt, one) for prompt, one in zip(prompts, params, strict=True)
    ]
    return [result for _, result in sorted(runtime.sync_engine.complete(requests), key=lambda pair: pair[0])]


def alone(llm, prompts, params):
    """Each request by itself, with no drafts."""
    return [
        llm.generate(prompt, replace(one, speculative=False))[0] for prompt, one in zip(prompts, params, strict=True)
    ]


def assert_idle(runtime):
    for model in runtime.loaded.all_models:
        assert model.allocator.pool.held == 0
        assert model.allocator.pool.available == model.allocator.pool.size
        if isinstance(model.allocator, HybridAllocator):
            assert model.allocator.unclaimed == model.allocator.sizes
    assert runtime.engine.scheduler.concurrency == 0


class ScriptedDrafter(Drafter):
    """Knows each request's true text. `moods` are drawn at random, one for each round."""

    def __init__(self, truths, moods, seed=0):
        self.truths = truths
        self.moods = moods
        self.known = set()  # the ids of the requests that it has drafted for, until they are released
        self.random = random.Random(seed)

    def draft(self, batch, budget, deadline):
        self.known |= {request.request_id for request in batch.requests}
        mood = self.random.choice(self.moods)
        if mood == "dead":
            raise ConnectionError(DEAD)
        if mood == "malformed":
            batch.add(self._malformed(len(batch.requests)))
        elif mood != "stalling":
            pairs = zip(batch.requests, batch.max_pending, strict=True)
            batch.add(TreeBatch.of([self._tree(mood, request, 6 + pending) for request, pending in pairs]))

    def release(self, request):
        self.known.discard(request.request_id)

    def _malformed(self, num_requests):
        def trees(token=5, parent=ROOT, confidence=0.5, extra_rows=0):
            return TreeBatch.of([[Node(token, parent, Source.MODEL, confidence)]] * (num_requests + extra_rows))

        bad_values = [trees(token=10**6), trees(token=-2), trees(parent=3), trees(confidence=float("nan"))]
        return self.random.choice([*bad_values, trees(extra_rows=1), replace(trees(), tokens=trees().tokens * 1.0)])

    def _tree(self, mood, request, depth):
        # It runs past the end of the answer, which the engine must not follow.
        future = (self.truths[request.request_id][len(request.tokens) :] + [7] * depth)[:depth]
        nodes = []
        for token in future:
            parent, decoy = len(nodes) - 1, (token + self.random.randrange(1, 200)) % 258
            if mood == "bushy":  # the decoy comes first, so the accepted path's KV has to move
                nodes.append(Node(decoy, parent, Source.RUNNER_UP, 0.9))
            nodes.append(Node(decoy if mood == "wrong" else token, parent, Source.MODEL, 0.8))
        return nodes
