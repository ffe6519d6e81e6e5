"""Documents reach the model, and media blocks no conversation but the one request that brings it."""

import base64

import pytest

from tests.engines import runtime_with
from tests.server.servers import HELLO, serving

TEXT = base64.b64encode("The sky is grün.".encode()).decode()
SKY = [{"type": "text", "text": "The sky is grün."}]
RESULT = {"type": "search_result", "source": "notes://1", "title": "Skies", "content": SKY}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
ANSWER = {"role": "assistant", "content": "Yes."}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def tool_result(*parts):
    return {"type": "tool_result", "tool_use_id": "a", "content": list(parts)}


@pytest.fixture(scope="module")
def ask(deep):
    """Returns the prompt, or else the error."""
    runtime, prompts = runtime_with(deep, draft="none"), []
    add = runtime.engine.add
    runtime.engine.add = lambda request: prompts.append(request.tokens.copy()) or add(request)

    def ask(route, messages, **fields):
        if route == "responses":
            fields |= {"input": messages, "max_output_tokens": 1}
        else:
            fields |= {"messages": messages, "max_tokens": 1}
        response = server.http.post(f"/v1/{route}", json=fields)
        if response.status_code == 400:
            return response.json()["error"]["message"]
        return runtime.input_processor.tokenizer.decode(prompts.pop())

    with serving(runtime) as server:
        yield ask


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize(
    ("block", "heading"),
    [
        (RESULT, "Title: Skies\nSource: notes://1\n"),
        ({"type": "document", "source": {"type": "text", "data": SKY[0]["text"]}, "context": "Old"}, "Context: Old\n"),
        ({"type": "document", "source": {"type": "content", "content": SKY}, "title": "Skies"}, "Title: Skies\n"),
        ({"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": TEXT}}, ""),
    ],
)
def test_a_document_reaches_the_model_in_its_place(ask, block, heading, in_result):
    parts = {"type": "text", "text": "Before"}, block, {"type": "text", "text": "After"}
    messages = [*HELLO, CALL, user(tool_result(*parts))] if in_result else [user(*parts)]
    assert f"Before\n<document>\n{heading}The sky is grün.\n</document>\nAfter" in ask("messages", messages)


def test_a_text_file_reaches_the_model(ask):
    file = {"filename": "sky.txt", "file_data": f"data:text/plain;base64,{TEXT}"}
    for route, part in (
        ("responses", {"type": "input_file", **file}),
        ("chat/completions", {"type": "file", "file": file}),
    ):
        assert "Title: sky.txt\nThe sky is grün." in ask(route, [user(part)])
    assert "only text" in ask("responses", [user({"type": "input_file", "file_data": "data:text/plain;base64,/w=="})])


def test_an_earlier_refusal_is_what_the_assistant_said(ask):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    assert "assistant:I cannot." in ask("chat/completions", [*HELLO, refusal, *HELLO])


@pytest.mark.parametrize(("media", "words"), [(IMAGE, "An image was left out"), (PDF, "A document was left out")])
def test_media_in_messages(ask, media, words):
    result = tool_result(*SKY, media)
    assert f"grün.\n[{words}" in ask("messages", [*HELLO, CALL, user(result), ANSWER, *HELLO])
    assert words in ask("messages", [*HELLO, CALL, user(result, *SKY)])
    assert words in ask("messages", [user(media), ANSWER, *HELLO])
    assert ask("messages", [*HELLO, CALL, user(result)]).startswith("messages[2].content[0].content[1].type: only text")
    assert ask("messages", [*HELLO, ANSWER, user(*SKY, media)]).startswith("messages[2].content[1].type: only text")
    assert ask("messages", HELLO, system=[media]).startswith("system[0].type: only text")


def test_an_image_in_openais_apis(ask):
    call = {"type": "function_call", "call_id": "a", "name": "look"}
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    histories = {
        "responses": [call, {"type": "function_call_output", "call_id": "a", "output": [image]}],
        "chat/completions": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
            {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url", "image_url": {}}]},
        ],
    }
    for route, history in histories.items():
        for messages in [*HELLO, *history], [*HELLO, *history, ANSWER, *HELLO], [user(image), *HELLO]:
            assert "An image was left out" in ask(route, messages)
        assert "[3].content[0].type: only text" in ask(route, [*HELLO, *history, user(image)])


def test_a_bad_document_names_its_field(ask):
    assert ask("messages", [user({"type": "document"})]).startswith("messages[0].content[0].source: ")
