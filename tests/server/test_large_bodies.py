"""A body of very many pieces is refused before it is parsed. benchmarks/large_requests.py has the times."""

import json
import random
import tracemalloc

import pytest

from paceline.chat.calls import choose_call_format
from paceline.chat.conversation import Call, Conversation, Turn
from paceline.chat.template import ChatTemplate
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.server import body_limits
from paceline.server.errors import ApiError
from tests.server.test_agents import TEMPLATE

MESSAGE = '{"role":"user","content":""}'
CALL = '{"type":"function_call","call_id":"a","name":"f"}'


def listed(item, count):
    return f"[{','.join([item] * count)}]"


@pytest.mark.parametrize(
    ("path", "template", "item", "count"),
    [
        ("/v1/responses", '{"input":%s}', CALL, 160_000),
        ("/v1/chat/completions", '{"messages":%s}', MESSAGE, 500_000),
        ("/v1/messages", '{"messages":[{"role":"user","content":%s}]}', '{"type":"text"}', 500_000),
        ("/tokenize", '{"prompt":"a","unknown":%s}', "[]", 3_000_000),
        ("/v1/completions", '{"prompt":%s}', '"ab"', 3_000_000),
        ("/detokenize", '{"tokens":%s}', "1", 8_000_000),
    ],
)
def test_it_is_refused_with_little_memory(server, path, template, item, count):
    body = (template % listed(item, count)).encode()
    tracemalloc.start()
    try:
        response = server.http.post(path, content=body)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 400
    assert "and the limit is" in response.text
    assert peak_bytes < 10 * len(body)


def test_more_messages_than_the_context_has_tokens_never_reach_the_template(server):
    error = server.chat([json.loads(MESSAGE)] * 257).json()["error"]
    assert (error["code"], "257 messages" in error["message"]) == ("context_length_exceeded", True)


@pytest.mark.parametrize(("count", "num_messages"), [(256, 1), (257, 257)])
def test_very_many_calls_of_one_message_get_a_message_each(tiny, count, num_messages):
    tokenizer = Tokenizer(ModelSource.find(str(tiny)))
    tokenizer.configure_chat(TEMPLATE, allows_control_tokens=False)
    calls = [Call(str(index), "f", "{}") for index in range(count)]
    turns = [Turn("user", "a"), Turn("assistant", calls=calls), *(Turn("tool", call_id=call.id) for call in calls)]
    template = ChatTemplate(tokenizer, choose_call_format("auto", TEMPLATE), None)
    prompt = tokenizer.decode(template.encode(Conversation(turns=turns), {}, 10**5))
    assert (prompt.count("assistant:"), prompt.count("({})"), prompt.count("tool:")) == (num_messages, count, count)


def test_the_limits_are_exact_whatever_the_texts_hold(monkeypatch):
    dice = random.Random(0)
    for _ in range(200):
        texts = ["".join(dice.choices('{[,"\\a', k=dice.randrange(8))) for _ in range(dice.randrange(1, 6))]
        raw = json.dumps([{text: []} for text in texts]).encode()
        counts = {"MAX_CONTAINERS": 1 + 2 * len(texts), "MAX_STRINGS": len(texts), "MAX_COMMAS": len(texts) - 1}
        for name, count in counts.items():
            with monkeypatch.context() as patch:
                patch.setattr(body_limits, name, count)
                body_limits.check_num_pieces(raw)
                patch.setattr(body_limits, name, count - 1)
                with pytest.raises(ApiError, match=f"has {count} "):
                    body_limits.check_num_pieces(raw)
