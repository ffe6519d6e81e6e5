"""Trees that are drafted behind pending tokens, against those that the reference drafts once it knows them."""

from functools import partial

import pytest

from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import ROOT, ints
from paceline.spec_decode.drafters import tree_runner
from paceline.spec_decode.protocol import Drafter
from tests.checkpoints import GEMMA3, QWEN35, write_checkpoint
from tests.engines import assert_idle, complete, endless, random_prompt, runtime_with
from tests.heads import write_dflash, write_head

pytestmark = pytest.mark.cuda

PROMPTS = [random_prompt(27), random_prompt(10, 1)]  # Both answers cross the edge of a page.
# A negative penalty makes the last tokens likely, so a drafter that overlooked them would draft others.
PARAMS = [endless(12), endless(12, temperature=1, seed=1, frequency_penalty=-1.5)]
# The interpreter is slow, so the models have as few layers and heads as their kinds allow.
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}
RECURRENT = QWEN35 | ONE_HEAD | {"num_hidden_layers": 2, "layer_types": QWEN35["layer_types"][:2]}
RECURRENT |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
WINDOWED = GEMMA3 | ONE_HEAD | {"num_hidden_layers": 2, "layer_types": GEMMA3["layer_types"][:2]}
DRAFTERS = {
    "recurrent model": partial(write_checkpoint, **RECURRENT),
    "model with a window": partial(write_checkpoint, **WINDOWED),
    "head": write_head,
    "dflash": partial(write_dflash, block_size=3),
}


class Watcher(Drafter):
    """Notes the candidates, and replaces them with scripted trees, so that every run has the same outcomes."""

    def __init__(self, truths):
        self.rounds = {}  # by request and length: the confidence of each path
        self.num_drafted_ahead = 0
        self._truths = truths
        self._lengths = [len(prompt) + 1 for prompt in PROMPTS]  # with the pending tokens

    def draft(self, batch, budget, deadline):
        found, scripted = batch.table.candidates(batch.seats), []
        lengths = [self._lengths[request.request_id] for request in batch.requests]
        for row, (request, length) in enumerate(zip(batch.requests, lengths, strict=True)):
            request_id, nodes = request.request_id, []
            future = self._truths[request_id][length:]
            # The end of the answers shortens a DFlash block, which changes all its rows, and a host that lags is late.
            if len(future) > 2:
                paths = zip(found.path_tokens(row), found.confidences[row], strict=True)
                self.rounds[request_id, length] = {path: value for path, value in paths if path[-1] >= 0}
                self.num_drafted_ahead += length > len(request.tokens)
                num_accepted = (sum(id_ == request_id for id_, _ in self.rounds) + request_id) % 3
                for depth, parent in enumerate([ROOT, 1]):  # Each true token follows a decoy.
                    tokens = future[depth] + 1, future[depth] + 2 * (depth == num_accepted)
                    nodes += [Node(token % 258, parent, Source.MODEL, 0.9) for token in tokens]
                self._lengths[request_id] += num_accepted
            self._lengths[request_id] += 1
            scripted.append(nodes)
        batch.table.drop_candidates(batch.seats)
        batch.table.add_trees(batch.seats, TreeBatch.of(scripted), ints(lengths))


def watch(model, draft, truths, **options):
    watched = Watcher(truths)
    runtime = runtime_with(model, draft=str(draft), draft_tokens=4, draft_quantization="none", **options)
    runtime.engine.speculator.drafters.append(watched)
    answers = [result.token_ids for result in complete(runtime, PROMPTS, PARAMS)]
    assert [prompt + answer for prompt, answer in zip(PROMPTS, answers, strict=True)] == truths
    assert_idle(runtime)
    return watched


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("target"), **ONE_HEAD, head_dim=16)
    results = complete(runtime_with(model, backend="reference", draft="none"), PROMPTS, PARAMS)
    return model, [prompt + result.token_ids for prompt, result in zip(PROMPTS, results, strict=True)]


@pytest.mark.parametrize("name", DRAFTERS)
def test_the_trees_are_those_of_drafting_afterwards(target, tmp_path, monkeypatch, name):
    monkeypatch.setattr(tree_runner, "MAX_LEVELS", 2)
    (model, truths), draft = target, DRAFTERS[name](tmp_path)
    expected = watch(model, draft, truths, backend="reference")
    found = watch(model, draft, truths, device="cuda")
    assert found.rounds.keys() == expected.rounds.keys()
    assert expected.num_drafted_ahead == 0
    assert found.num_drafted_ahead >= 4
    num_deep = 0
    for key, wanted in expected.rounds.items():
        # The two back ends plan different shapes. They share the likeliest child of ROOT, and usually more.
        shared = wanted.keys() & found.rounds[key].keys()
        assert bool(shared) == bool(wanted)
        assert [found.rounds[key][path] for path in shared] == pytest.approx(
            [wanted[path] for path in shared], abs=2e-3
        )
        num_deep += sum(len(path) > 1 for path in shared)
    assert num_deep >= 4
