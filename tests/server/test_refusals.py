import json

import pytest

from tests.server.servers import HELLO, events


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema, "maxItems": 1}
    return schema


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}}}


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


SHARED = [
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"max_tokens": -2}, "max_tokens"),
    ({"n": 0}, "n"),
    ({"n": 10**30}, "n"),
    ({"best_of": 3}, "best_of"),
    ({"seed": 2**70}, "seed"),
    ({"stop": ["a", 5]}, "stop[1]"),
    ({"stop_token_ids": [258]}, "stop_token_ids"),
    ({"logit_bias": {"258": 1}}, "logit_bias"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"min_tokens": 9, "max_tokens": 3}, "min_tokens"),
    ({"prompt_logprobs": 257}, "prompt_logprobs"),
    (
        {"n": 1000, "prompt_logprobs": 256, "prompt": "a" * 200, "messages": [{"role": "user", "content": "a" * 200}]},
        "logprobs",
    ),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"guided_regex": "a"}, "guided_regex"),
    ({"documents": [{"text": "a"}]}, "documents"),
    ({"dry_multiplier": 0.8}, "dry_multiplier"),
    ({"lora": [{"id": 0, "scale": 1}]}, "lora"),
    *(
        ({"structured_outputs": asked}, "structured_outputs")
        for asked in [{}, {"regex": "("}, {"grammar": "root ::= ("}, {"json": "{"}, {"regex": "a", "choice": ["a"]}]
    ),
    ({"verify": "partial"}, "verify"),
    ({"prediction": {"type": "content", "content": "a" * 10**5}}, "prediction"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    (schema_format({"type": "nonsense"}), "response_format"),
    (schema_format({"$ref": "#/$defs/missing"}), "response_format"),
    (schema_format({"$ref": "#"}), "response_format"),
    (schema_format({"type": "integer", "minimum": 2, "maximum": 1}), "response_format"),
    (schema_format({"type": "string", "pattern": "(" * 5000}), "response_format"),
    (schema_format({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "response_format"),
    (schema_format(nested(101)), "response_format"),
]
COMPLETIONS = [
    *(
        ({"prompt": prompt}, "prompt")
        for prompt in ["", [], [[]], ["a", ""], [258], [-1], [2**70], None, "a" * 256, ["a"] * 1025]
    ),
    ({"prompt": [258], "echo": True}, "prompt"),
    ({"prompt": [1, "a"]}, "prompt[1]"),
    ({"logprobs": 257, "echo": True}, "logprobs"),
    ({"suffix": "the end"}, "suffix"),
]
CHAT = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "a" * 300}]}, "messages"),
    ({"max_completion_tokens": -2}, "max_completion_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 257}, "top_logprobs"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tools": [tool()], "tool_choice": tool(name="g")}, "tool_choice"),
    ({"tools": [tool(parameters={"properties": 5})], "tool_choice": "required"}, "tools"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ({"chat_template_kwargs": {"tokenize": True}}, "chat_template_kwargs"),
    ({"tools": [tool(parameters={"type": "array"})], "tool_choice": "required"}, "tools"),
    ({"tools": [tool(parameters={"properties": 5})], **schema_format({})}, "tools"),
    ({"tools": [tool()], **schema_format({"properties": 5})}, "response_format"),
    ({"continue_final_message": True, **schema_format({})}, "continue_final_message"),
    (
        {"response_format": {"type": "json_object", "json_schema": {"type": "object"}}},
        "response_format.json_schema.schema",
    ),
]


def assert_refused(response, status, param=None):
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param), error
    assert set(error) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(("fields", "param"), SHARED + COMPLETIONS, ids=lambda value: str(value)[:50])
def test_a_bad_completion_names_its_field(server, fields, param):
    assert_refused(server.complete(**{key: value for key, value in fields.items() if key != "messages"}), 400, param)


@pytest.mark.parametrize(("fields", "param"), SHARED + CHAT, ids=lambda value: str(value)[:50])
def test_a_bad_streamed_chat_names_its_field(server, fields, param):
    response = server.chat(**{key: value for key, value in fields.items() if key != "prompt"}, stream=True)
    assert_refused(response, 400, param)


@pytest.mark.parametrize("kind", ["image_url", "input_audio", "file"])
def test_a_part_that_is_not_text_is_refused_as_such(server, kind):
    parts = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"data": "AAAA"}}]
    response = server.chat(messages=[{"role": "user", "content": parts}])
    assert_refused(response, 400, "messages[0].content[1].type")
    assert "only text is supported" in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe", b"[" * 10**5, b'{"prompt": "\\ud800"}'], ids=range(6))
def test_a_body_that_is_no_json_object(server, body):
    assert_refused(server.http.post("/v1/completions", content=body), 400)


def test_other_refusals_have_the_same_shape(server):
    assert_refused(server.http.post("/v1/completions", content=b'{"prompt": "a", "top_p": NaN}'), 400, "top_p")
    assert_refused(server.complete(model="another"), 404, "model")
    assert_refused(server.http.get("/v1/completions"), 405)
    assert_refused(server.http.get("/nowhere"), 404)
    assert_refused(server.http.post("/tokenize", json={}), 400, "prompt")
    assert_refused(server.http.post("/detokenize", json={"tokens": [-1]}), 400, "tokens")
    assert server.complete("a" * 256).json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"num_predict": 3}}, "of Ollama. Here, options is the body's own fields"),
        ({"format": "json"}, "of Ollama. Here, format is `response_format`"),
        ({"think": False}, "of Ollama. Here, think is `reasoning_effort`"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images: Paceline lacks this field of Ollama"),
        ({"n_predict": 3}, "of llama-server. Here, n_predict is `max_tokens`"),
        ({"use_beam_search": True}, "of vLLM. Here, use_beam_search has no counterpart"),
        ({"functions": [{"name": "f"}]}, "use tools"),
    ],
)
def test_another_engines_field_is_refused_with_its_owner_and_ours(server, fields, words):
    response = server.chat(**fields)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True)


def test_ollamas_fields_that_change_nothing_are_accepted(server, caplog):
    messages = [HELLO[0] | {"images": []}]
    assert server.chat(messages=messages, options={}, format="", keep_alive="5m", max_tokens=1).status_code == 200
    assert "of Ollama. Here, keep_alive is the server's --idle-unload-seconds" in caplog.text


def test_another_engines_route_gets_a_404_that_names_ours(server):
    for method, path, words in (
        ("POST", "/api/chat", "of Ollama. Here, /api/chat is POST /v1/chat/completions"),
        ("GET", "/api/tags", "of Ollama. Here, /api/tags is GET /v1/models"),
        ("POST", "/api/blobs/sha256:0", "of Ollama. Here, /api/blobs/sha256:0 has no counterpart"),
        ("POST", "/completion", "of llama-server. Here, /completion is POST /v1/completions"),
    ):
        response = server.http.request(method, path)
        assert_refused(response, 404)
        assert words in response.json()["error"]["message"]


def test_what_real_clients_send_is_accepted(server):
    known = server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]
    nulls = dict.fromkeys([*known, "audio"]) | {"messages": HELLO, "max_tokens": 2}
    for fields in (
        nulls,
        {
            "user": "u",
            "modalities": ["text"],
            "stop": "",
            "seed": -1,
            "top_p": 0,
            "tools": [],
            "reasoning_effort": "medium",
        },
    ):
        assert server.chat(**{"max_tokens": 2} | fields).status_code == 200
    assert server.http.post("/v1/completions", content=json.dumps({"prompt": "a"}).encode("utf-8-sig")).is_success
    assert server.complete(**schema_format(nested(90))).is_success


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_field_of_chat_completions_is_obeyed_or_refused_in_the_other_apis(server, path):
    body = {"input": HELLO, "messages": HELLO, "max_tokens": 5, "max_output_tokens": 5, "stop": []}
    (token,) = server.http.post("/tokenize", json={"prompt": "z"}).json()["tokens"]
    assert '"zzzzz"' in server.http.post(path, json=body | {"logit_bias": {token: 100}}).text
    for field in {"stop": "a"}, {"response_format": {"type": "json_object"}}:
        assert "not supported on this route" in server.http.post(path, json=body | field).text


def test_bad_requests_do_not_disturb_a_stream(server):
    fields = {"max_tokens": 200, "ignore_eos": True}
    expected = server.complete(**fields).json()["choices"][0]["text"]
    body = {"prompt": "abc", "temperature": 0, "stream": True, **fields}
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        assert [server.complete(prompt).status_code for prompt in ([999], "")] == [400, 400]
        assert server.complete(**fields, temperature=1e-30).json()["choices"][0]["text"] == expected
        stream.read()
    assert "".join(chunk["choices"][0]["text"] for chunk in events(stream)) == expected
