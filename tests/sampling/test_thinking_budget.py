"""Random models, which would think for ever."""

import json
from dataclasses import replace

import jsonschema
import pytest

from paceline import SamplingParams
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Conversation, Turn
from paceline.sampling.constraints import Constraint
from tests.checkpoints import EOS, TEMPLATE, byte_tokenizer, write_checkpoint
from tests.engines import load, load_self_drafting
from tests.kv_cache.views import SMALL_VIEW
from tests.server.servers import HELLO

THINK, END_THINK = 258, 259
BUDGETS = [0, 1, 2, 5, 6, 7, 150]


def write_endless_thinker(folder, markers):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(markers)
    tokenizer.chat_template = "{# </think> #}" + TEMPLATE + "<think>"
    tokenizer.save_pretrained(write_checkpoint(folder, vocab_size=260))
    return folder


def params_for(budget, **settings):
    bias = dict.fromkeys([EOS, THINK, END_THINK, *byte_tokenizer().encode("\n")], -100)
    return SamplingParams(
        thinking_token_budget=budget, seed=budget, max_tokens=budget + 12, logit_bias=bias, **settings
    )


@pytest.mark.parametrize("markers", [["<think>", "</think>"], []], ids=["tokens", "text"])
@pytest.mark.parametrize("options", [{}, SMALL_VIEW | {"verify": "deferred"}], ids=["full", "deferred"])
def test_the_thinking_closes_at_the_budget_in_a_batch_with_drafts(tmp_path, markers, options):
    folder = write_endless_thinker(tmp_path, markers)
    plain, params = load(folder, draft="none"), list(map(params_for, BUDGETS))
    closer = plain.get_tokenizer().encode("\n</think>")
    drafted = load_self_drafting(folder, **options).chat([HELLO] * len(params), params)
    unlimited = plain.chat([HELLO] * len(params), [replace(one, thinking_token_budget=-1) for one in params])
    for budget, one, result, free in zip(BUDGETS, params, drafted, unlimited, strict=True):
        assert result.token_ids[: budget + len(closer)] == free.token_ids[:budget] + closer
        assert result.token_ids == plain.chat(HELLO, one)[0].token_ids
        assert (result.text.count("</think>"), free.text.count("</think>")) == (1, 0)
    assert drafted[-1].speculation.num_accepted_draft_tokens > 50


@pytest.mark.parametrize("markers", [["<think>", "</think>"], []], ids=["tokens", "text"])
def test_a_grammar_holds_after_the_budget(tmp_path, markers):
    runtime, schema = load_self_drafting(write_endless_thinker(tmp_path, markers))._runtime, {"enum": ["a", 7]}
    conversation = Conversation(turns=[Turn("user", "Hi")], constraint=Constraint("json", schema, "test"))
    chat_format = ChatFormat(runtime.input_processor)
    specs = [
        chat_format.prepare(conversation, replace(params_for(budget), max_tokens=40)).specs for budget in range(12)
    ]
    for budget, result in runtime.sync_engine.complete(list(map(runtime.input_processor.requests_for, specs))):
        thought, _, answer = result.text.partition("\n</think>")
        jsonschema.validate(json.loads(answer), schema)
        assert budget <= len(thought.encode()) <= budget + 3  # A character is finished first.
