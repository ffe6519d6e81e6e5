"""Tool loops through the official clients of all three APIs. A grammar makes a tiny model say what each test needs."""

import json
import random
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest

from paceline.server import reply, response_store
from tests.checkpoints import byte_tokenizer, write_checkpoint
from tests.engines import assert_idle, runtime_with
from tests.server.servers import HELLO, NAME, Turnstile, events, serving

TEMPLATE = (
    "{# <parameter= </think> #}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.reasoning_content }}|{{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.arguments | tojson }}){% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
ARGUMENTS = [{"city": "Oslo", "days": 2}, {"city": "7"}]
CALLS = (
    "<think>\nI need it.\n</think>\n\nOne moment.\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=weather>\n<parameter=city>\n7\n</parameter>\n</function>\n</tool_call>"
)
SYSTEM = "Be helpful. " * 60
SECOND_PROMPT = (
    f"[weather]<|turn|>system:|{SYSTEM}<|turn|>user:|Hello"
    '<|turn|>assistant:I need it.|One moment.({"city": "Oslo", "days": 2})({"city": "7"})'
    "<|turn|>tool:|Rain<|turn|>tool:|Rain<|turn|>"
)
CHAT_TOOL = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
RESPONSES = {
    "model": NAME,
    "instructions": SYSTEM,
    "tools": [{"type": "web_search"}, {"type": "function", **CHAT_TOOL["function"]}],
}
MESSAGES = {"model": NAME, "max_tokens": 32000, "thinking": {"type": "enabled", "budget_tokens": 1024}, "timeout": 60}
MESSAGES["tools"] = [
    {"type": "web_search_20250305", "name": "web_search"},
    {"name": "weather", "input_schema": PARAMETERS},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("agent"), byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(write_checkpoint(folder, max_position_embeddings=4096))
    runtime = runtime_with(folder, draft=str(folder), draft_tokens=4, kv_cache_memory_bytes=128 * 12288)
    with serving(runtime, api_keys=("none", "other")) as running:
        running.http.headers["authorization"] = "Bearer none"
        running.anthropic = anthropic.Anthropic(base_url=running.url, api_key="none", max_retries=0)
        yield running


@contextmanager
def saying(server, text):
    """Yields a list that gets the text of each prompt."""
    processor, prompts = server.runtime.input_processor, []
    grammar, create = processor.byte_vocabulary.compile(f"start: {json.dumps(text)}", "test"), processor.create_specs

    def create_specs(batch, params, own_grammar, **more):
        prompts.append(processor.tokenizer.decode(batch[0], skip_special_tokens=False))
        return create(batch, params, grammar, **more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "create_specs", create_specs)
        yield prompts


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions(server, stream):
    chat, messages = server.openai.chat.completions, [{"role": "system", "content": SYSTEM}, *HELLO]
    fields = {"model": NAME, "tools": [CHAT_TOOL, {"type": "web_search"}], "max_tokens": 32000}
    with saying(server, CALLS):
        if stream:
            with chat.stream(
                messages=messages, **fields | {"tools": []}, extra_body={"tools": fields["tools"]}
            ) as chunks:
                (choice,) = chunks.until_done().current_completion_snapshot.choices
        else:
            (choice,) = chat.create(messages=messages, **fields).choices
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == ARGUMENTS
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "One moment.")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in choice.message.tool_calls]
    with saying(server, "Rainy.") as prompts:
        chat.create(messages=[*messages, choice.message.model_dump(), *results], **fields)
    assert prompts == [SECOND_PROMPT]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_responses(server, stream, stored):
    responses, fields = server.openai.responses, RESPONSES | {"extra_body": {"cache_salt": f"{stream}{stored}"}}
    with saying(server, CALLS):
        if stream:
            seen = list(responses.create(input="Hello", stream=True, **fields))
            assert [one.sequence_number for one in seen] == list(range(len(seen)))
            first, deltas = seen[-1].response, {}
            for one in seen:
                type(one).model_validate(one.model_dump())
                if one.type.endswith(".delta"):
                    deltas[one.output_index] = deltas.get(one.output_index, "") + one.delta
            assert list(deltas.values()) == ["I need it.", "One moment.", *map(json.dumps, ARGUMENTS)]
            assert [one.item for one in seen if one.type == "response.output_item.done"] == first.output
        else:
            first = responses.create(input="Hello", **fields)
    type(first).model_validate(first.model_dump())
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.status, first.output_text, first.usage.output_tokens) == ("completed", "One moment.", len(CALLS) + 1)
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 40
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Rain"} for item in first.output[2:]]
    history = (
        {"previous_response_id": first.id, "input": results} if stored else {"input": [*HELLO, *first.output, *results]}
    )
    with (
        saying(server, "Rainy.") as prompts,
        responses.stream(**history, **fields | {"tools": RESPONSES["tools"][1:]}) as second,
    ):
        assert second.get_final_response().output_text == "Rainy."
        assert second.get_final_response().usage.input_tokens_details.cached_tokens > 0.95 * first.usage.input_tokens
    assert prompts == [SECOND_PROMPT]


@pytest.mark.parametrize("stream", [False, True])
def test_messages(server, stream):
    def ask(messages, billing):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={billing};", SYSTEM)]
        fields = MESSAGES | {"messages": messages, "system": system, "extra_body": {"cache_salt": str(stream)}}
        if not stream:
            return server.anthropic.messages.create(**fields)
        with server.anthropic.messages.stream(**fields) as chunks:
            return chunks.get_final_message()

    with saying(server, CALLS):
        first = ask(HELLO, 1)
    anthropic.types.Message.model_validate(first.to_dict())
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, [call.input for call in calls]) == ("I need it.", "One moment.", ARGUMENTS)
    assert (first.stop_reason, first.usage.output_tokens) == ("tool_use", len(CALLS) + 1)
    counted = server.anthropic.messages.count_tokens(
        messages=HELLO, system=SYSTEM, **{key: MESSAGES[key] for key in ("model", "tools", "thinking")}
    )
    assert counted.input_tokens == first.usage.input_tokens
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]} for call in calls
    ]
    with saying(server, "Rainy.") as prompts:
        second = ask([*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}], 2)
    assert (second.stop_reason, prompts) == ("end_turn", [SECOND_PROMPT])
    assert second.usage.cache_read_input_tokens > 0.95 * first.usage.input_tokens


def test_thinking_reaches_a_client_that_reads_only_summaries_and_comes_back(server):
    fields = RESPONSES | {"reasoning": {"summary": "auto"}, "store": False}
    with saying(server, CALLS), server.openai.responses.stream(input="Hello", **fields | {"tools": []}) as stream:
        deltas = [one.delta for one in stream if one.type == "response.reasoning_summary_text.delta"]
        item = stream.get_final_response().output[0]
    assert "".join(deltas) == item.summary[0].text == item.content[0].text == "I need it."
    for kept in {"summary": item.summary}, {"summary": [], "encrypted_content": item.encrypted_content}:
        with saying(server, "Rainy.") as prompts:
            server.openai.responses.create(input=[*HELLO, {"type": "reasoning", **kept}, *HELLO], **fields)
        assert "assistant:I need it.|" in prompts[0]


def test_thinking_is_signed_since_clients_drop_it_otherwise(server):
    with saying(server, CALLS):
        whole = server.anthropic.messages.create(**MESSAGES, messages=HELLO)
        seen = list(server.anthropic.messages.create(**MESSAGES, messages=HELLO, stream=True))
    (place,) = [
        at for at, one in enumerate(seen) if one.type == "content_block_delta" and "signature" in one.delta.type
    ]
    assert (seen[place].index, seen[place + 1].type) == (0, "content_block_stop")
    assert seen[place].delta.signature == whole.content[0].signature != ""


def test_limits_stops_and_a_begun_answer(server):
    with saying(server, CALLS) as prompts:
        cut = server.openai.responses.create(input="Hello", max_output_tokens=len(CALLS) - 45, **RESPONSES)
        assert (cut.status, cut.incomplete_details.reason, len(cut.output)) == ("incomplete", "max_output_tokens", 3)
        fields = MESSAGES | {"messages": HELLO}
        assert server.anthropic.messages.create(**fields | {"max_tokens": 9}).stop_reason == "max_tokens"
        assert server.anthropic.messages.create(**fields, stop_sequences=["moment"]).stop_sequence == "moment"
        server.anthropic.messages.create(
            model=NAME, max_tokens=1, messages=[*HELLO, {"role": "assistant", "content": "So"}]
        )
        assert prompts[-1].endswith("assistant:|So")
    with saying(server, " more</think>Done."):
        messages = [*HELLO, {"role": "assistant", "content": "<think>Hm,"}]
        message = server.chat(messages, continue_final_message=True).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" more", "Done.")


def test_a_stop_inside_the_only_call_is_not_reported_as_a_call(server):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    with saying(server, CALLS):
        choice = server.chat(HELLO, tools=tools, stop="slo", max_tokens=len(CALLS)).json()["choices"][0]
    assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("stop", False)


class Flag(pydantic.BaseModel):
    on: bool


def test_structured_output_and_required_calls(server):
    effort = {"reasoning": {"effort": "none"}}
    assert isinstance(
        server.openai.responses.parse(model=NAME, input="a", text_format=Flag, **effort).output_parsed, Flag
    )
    tool = {"name": "f", "input_schema": Flag.model_json_schema()}
    fields = {"model": NAME, "max_tokens": 200, "messages": HELLO}
    (block,) = server.anthropic.messages.create(
        **fields, tools=[tool], tool_choice={"type": "tool", "name": "f"}
    ).content
    Flag.model_validate(block.input)
    assert isinstance(server.anthropic.messages.parse(**fields, output_format=Flag).parsed_output, Flag)


@pytest.mark.parametrize(
    "asked",
    [
        {"regex": "(yes|no)/[0-9]"},
        {"choice": ["yes/1", "no/2"]},
        {"grammar": 'root ::= ("yes" | "no") "/" [0-9]'},
        {"grammar": 'start: WORD "/" /[0-9]/\nWORD: "yes" | "no"'},
        {"json": '{"enum": ["yes/1", "no/2"]}'},
    ],
    ids=str,
)
def test_structured_outputs_with_and_without_drafts(server, asked):
    fields = {"structured_outputs": asked, "seed": 1, "temperature": 1}
    texts = {server.complete(**fields, speculative=flag).json()["choices"][0]["text"] for flag in (False, True)}
    assert len(texts) == 1
    texts.add(server.chat(**fields, reasoning_effort="none").json()["choices"][0]["message"]["content"])
    assert {text.strip('"') for text in texts} <= {f"{word}/{digit}" for word in ("yes", "no") for digit in range(10)}


def test_the_store_is_bounded_and_kept_apart_by_key(server, monkeypatch):
    def create(key="none", **fields):
        return server.openai.with_options(api_key=key).responses.create(
            model=NAME, input="a" * 500, max_output_tokens=1, **fields
        )

    monkeypatch.setattr(response_store, "MAX_STORED_CHARACTERS", 2500)
    oldest, _, newest, unstored = (create(store=store).id for store in (True, True, True, False))
    create(previous_response_id=newest, store=False)
    for key, response_id in ("other", newest), ("none", oldest), ("none", unstored):
        with pytest.raises(openai.BadRequestError, match="is not stored"):
            create(key, previous_response_id=response_id)


def test_errors_have_each_apis_shape(server):
    length = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert length < 4096
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {length} tokens") as refusal:
        server.openai.responses.create(model=NAME, input="a" * length)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for client, changes, kind, words in [
        (server.anthropic, {"system": "a" * length}, "invalid_request_error", "prompt is too long"),
        (server.anthropic, {"messages": image}, "invalid_request_error", "only text is supported"),
        (server.anthropic, {"model": "another"}, "not_found_error", "another"),
        (server.anthropic.with_options(api_key="wrong"), {}, "authentication_error", "x-api-key"),
    ]:
        with pytest.raises(anthropic.APIStatusError, match=words) as refusal:
            client.messages.create(**{"model": NAME, "max_tokens": 1, "messages": HELLO} | changes)
        assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
    assert (
        server.http.post("/v1/responses", json={"input": "a", "background": True}).json()["error"]["param"]
        == "background"
    )
    assert "does not implement" in server.http.post("/v1/moderations", json={}).text


def test_an_unknown_field_is_logged_once(server, caplog):
    messages = [*HELLO, {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}]}, *HELLO]
    for _ in range(2):
        assert server.chat(messages, max_tokens=2.0, **{"trace\nid": 7}).is_success
    assert caplog.text.count("'trace\\nid'") == 1


def test_a_silent_stream_is_kept_alive(server, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.002)

    def read_with_the_engine_held_at_first(path):
        turnstile = Turnstile(engine := server.runtime.engine)
        with server.http.stream("POST", path, json={"messages": HELLO, "max_tokens": 2, "stream": True}) as response:
            parts = response.iter_text()
            first = next(parts)
            turnstile.open()
            del engine.step
            return SimpleNamespace(text=first + "".join(parts))

    chat, message = map(read_with_the_engine_held_at_first, ("/v1/chat/completions", "/v1/messages"))
    assert chat.text.startswith(": keep-alive\n\n")
    assert message.text.startswith("event: ping\n")
    chat.text = chat.text.replace(": keep-alive\n\n", "")
    assert events(chat)[-1]["choices"][0]["finish_reason"]


BODIES = {
    "/v1/responses": RESPONSES
    | {
        "instructions": "a",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "a"},
        ],
        "text": {"format": {"type": "json_schema", "schema": PARAMETERS, "strict": True}},
        "tool_choice": {"type": "function", "name": "weather"},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    "/v1/messages": MESSAGES
    | {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *HELLO,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "weather", "input": {"days": 1}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a"}]},
        ],
        "tool_choice": {"type": "any"},
        "stop_sequences": ["a"],
    },
}
BODIES["/v1/messages/count_tokens"] = BODIES["/v1/messages"]
NUM_MALFORMED = 120
ODD_VALUES = [None, True, -1, 1e308, 2**70, "", "a", "<|end|>", "\0", [], [[]], [None], {}, {"type": "x"}, {"type": []}]


def malformed(value, rng):
    """Replaces or removes one value, at any depth."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    changed, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = malformed(value[key], rng)
    if rng.random() < 0.15:
        del changed[key]
    return changed


@pytest.mark.parametrize("path", BODIES)
def test_malformed_requests_get_no_5xx_and_leak_nothing(server, path):
    rng, statuses = random.Random(0), set()
    for _ in range(NUM_MALFORMED):
        body = malformed(malformed(BODIES[path], rng), rng)
        if isinstance(body, dict):
            body = body | {"max_tokens": 2, "max_output_tokens": 2, "stream": rng.random() < 0.5}
        statuses.add((response := server.http.post(path, json=body)).status_code)
        assert response.status_code < 500, body
    assert {200, 400} <= statuses
    server.wait_until_idle()
    assert_idle(server.runtime)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_gives_a_malformed_call_as_text(server, stream):
    text = CALLS[CALLS.index("One") : CALLS.index("Oslo")]
    with saying(server, text):
        if stream:
            with server.anthropic.messages.stream(messages=HELLO, **MESSAGES) as chunks:
                message = chunks.get_final_message()
        else:
            message = server.anthropic.messages.create(messages=HELLO, **MESSAGES)
    assert (message.stop_reason, [block.text for block in message.content]) == ("end_turn", [text])
