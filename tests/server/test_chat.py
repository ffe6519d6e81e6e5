"""Chat through the official client, on a real model."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.engines import REAL_MODEL, greedy, runtime_with
from tests.server.servers import HELLO, NAME, events, serving

pytestmark = pytest.mark.real_model

PLACE = {"type": "object", "required": ["city"], "additionalProperties": False}
PLACE |= {"properties": {"city": {"$ref": "#/$defs/city"}}, "$defs": {"city": {"enum": ["Paris", "Zürich"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "description": "Today's weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "get_time", "parameters": {"type": "object", "properties": {}}}},
]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=1, le=20)
    tags: list[pydantic.constr(max_length=8)] = pydantic.Field(max_length=2)


def test_whole_and_streamed_answers_match_the_python_api(real, real_plain):
    (expected,) = real_plain.chat(HELLO, greedy(40))
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    arguments = {"model": NAME, "messages": parts, "temperature": 0, "max_completion_tokens": 40}
    whole = real.openai.chat.completions.create(**arguments)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "stop")
    assert whole.usage.completion_tokens == len(expected.token_ids)
    deltas = [chunk.choices[0].delta for chunk in real.openai.chat.completions.create(**arguments, stream=True)]
    assert (deltas[0].role, bool(deltas[0].content)) == ("assistant", True)
    assert "".join(delta.content or "" for delta in deltas) == expected.text


@pytest.mark.parametrize("start", ["🎉" * 8, "Hello! How can I"])
def test_logprob_bytes_join_to_the_text(real, start):
    messages = [*HELLO, {"role": "assistant", "content": start}]
    fields = {"continue_final_message": True, "logprobs": True, "top_logprobs": 2, "max_tokens": 24, "stream": True}
    choices = [chunk["choices"][0] for chunk in events(real.chat(messages, **fields))]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert "\ufffd" not in text[:-1]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode(errors="replace") == text != ""
    assert all(entry["top_logprobs"][0]["logprob"] == entry["logprob"] for entry in entries)


def test_a_schema_holds_for_eight_at_once_and_drafts_change_nothing(real):
    def ask(seed, speculative=True):
        return real.openai.chat.completions.parse(
            model=NAME,
            messages=[{"role": "user", "content": 'Describe a pet. Not like {"kind": "fish", "age": 99}.'}],
            response_format=Pet,
            seed=seed,
            extra_body={"speculative": speculative},
        )

    with ThreadPoolExecutor(8) as pool:
        drafted, undrafted = list(pool.map(ask, range(8))), list(pool.map(ask, range(8), [False] * 8))
    assert all(isinstance(answer.choices[0].message.parsed, Pet) for answer in drafted)
    assert [answer.choices for answer in drafted] == [answer.choices for answer in undrafted]
    assert all(answer.metrics["speculative_decoding"]["mean_acceptance_length"] > 2 for answer in drafted)


def test_json_object(real):
    messages = [{"role": "user", "content": 'Reply in JSON with the keys "name" and "age": Ann is 31.'}]
    choice = real.chat(messages, response_format={"type": "json_object"}, max_tokens=200).json()["choices"][0]
    assert json.loads(choice["message"]["content"]) == {"name": "Ann", "age": 31}


@pytest.mark.parametrize("parser", ["hermes", "llama3_json"])
def test_required_and_named_calls_are_enforced_and_can_be_answered(parser):
    with serving(runtime_with(REAL_MODEL, quantization="int8"), tool_call_parser=parser) as server:
        chat = server.openai.chat.completions
        arguments = {"model": NAME, "messages": WEATHER, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
        for name, schema in ("get_time", {"const": {}}), ("get_weather", PLACE):
            (choice,) = chat.create(**arguments, tool_choice={"type": "function", "function": {"name": name}}).choices
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, name)
            jsonschema.validate(json.loads(call.function.arguments), schema)

        with chat.stream(**arguments, tool_choice="required", parallel_tool_calls=False) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        assert streamed.function.name in ("get_time", "get_weather")

        result = {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}
        messages = [*WEATHER, choice.message.model_dump(), result]
        tokens = server.http.post("/tokenize", json={"messages": messages, "tools": TOOLS}).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        assert all(text in prompt for text in ("Today's weather", call.function.arguments, "17 degrees"))


def test_a_prediction_is_drafted_from_and_changes_nothing():
    with serving(runtime_with(REAL_MODEL, quantization="int8", draft=("lookup",), draft_tokens=8)) as server:
        fields = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 60}
        expected = server.chat(**fields).json()["choices"]
        words = expected[0]["message"]["content"].split(" ")
        edited = " ".join([*words[:20], "purple", "monkeys", *words[23:]])
        for text, least, most in (edited, 35, 60), ("Quite unrelated.", 0, 0):
            answer = server.chat(**fields, prediction={"type": "content", "content": text}).json()
            counts = answer["usage"]["completion_tokens_details"]
            assert answer["choices"] == expected
            assert least <= counts["accepted_prediction_tokens"] <= most
            assert (counts["rejected_prediction_tokens"] > 0) == (text == edited)  # The other is never drafted from.
