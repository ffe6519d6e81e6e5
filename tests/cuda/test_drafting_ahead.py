"""Trees that are drafted behind a verification, against those that the reference drafts once it knows the tokens."""

from functools import partial

import pytest

from paceline.backends.cuda import graphs
from paceline.spec_decode.drafters.merged import MergedDrafter
from paceline.spec_decode.tree import TreeBatch
from tests.checkpoints import GEMMA3, QWEN35, write_checkpoint
from tests.engines import ScriptedDrafter, assert_idle, complete, endless, random_prompt, runtime_with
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
    "model": partial(write_checkpoint, num_hidden_layers=1),
    "recurrent model": partial(write_checkpoint, **RECURRENT),
    "model with a window": partial(write_checkpoint, **WINDOWED),
    "head": write_head,
    "dflash": partial(write_dflash, block_size=3),
}


class Watched(MergedDrafter):
    """Notes the main drafter's trees. The target verifies scripted ones, so every run has the same outcomes."""

    def __init__(self, scripted, main):
        super().__init__(scripted, main)
        self.rounds = {}  # by request and position: the confidence of each path
        self.num_drafted_ahead = 0

    def propose(self, batch, budget, deadline):
        return self._note(batch, self._main_drafter.propose(batch, budget, deadline), budget)

    def complete(self, batch, drafted, budget, deadline):
        self.num_drafted_ahead += int((drafted.sizes > 0).sum())
        return self._note(batch, drafted, budget)

    def _note(self, batch, trees, budget):
        # The end of the answers shortens a DFlash block, which changes all its rows. Drafting ahead cannot know that.
        if batch.max_depths.max() < 2:
            return TreeBatch.empty(len(batch))
        for row, (request_id, sampler) in enumerate(zip(batch.request_ids, batch.samplers, strict=True)):
            nodes = zip(trees.path_tokens(row), trees.confidences[row], strict=True)
            self.rounds[request_id, sampler.position] = {path: value for path, value in nodes if path[-1] >= 0}
        scripted = self._hint_drafter.propose(batch, budget, 0)
        for row, request_id in enumerate(batch.request_ids):
            num_accepted = (sum(id_ == request_id for id_, _ in self.rounds) + request_id) % 3  # of a depth of 2
            scripted.tokens[row, 2 * num_accepted + 1] += 1  # Each true token follows a decoy.
        return scripted.pruned(scripted.depths <= 2)


def watch(model, draft, truths, **options):
    runtime = runtime_with(model, draft=str(draft), draft_tokens=4, draft_quantization="none", **options)
    speculator = runtime.engine.speculator
    watched = speculator._drafter = Watched(ScriptedDrafter(truths, ["bushy"]), speculator._drafter)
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
    if name == "model":  # Its passes then launch their kernels one by one, as those of a large batch do.
        monkeypatch.setattr(graphs, "MAX_ROWS", 4)
    (model, truths), draft = target, DRAFTERS[name](tmp_path)
    expected = watch(model, draft, truths, backend="reference")
    found = watch(model, draft, truths, device="cuda")
    assert found.rounds.keys() == expected.rounds.keys()
    assert expected.num_drafted_ahead == 0
    assert found.num_drafted_ahead >= 6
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
