"""`item_reference`, and each key's share of the store."""

import pytest

from paceline.server import response_store
from tests.server import test_agents
from tests.server.servers import HELLO
from tests.server.test_agents import CALLS, RESPONSES, SECOND_PROMPT, saying

server = test_agents.server


def create(server, key="none", **fields):
    headers = {"authorization": f"Bearer {key}"}
    return server.http.post("/v1/responses", json={"input": "a", "max_output_tokens": 1} | fields, headers=headers)


def reference(item_id):
    return {"type": "item_reference", "id": item_id}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reference_stands_for_its_item(server, stream):
    with saying(server, CALLS):
        first = server.openai.responses.create(input="Hello", stream=stream, **RESPONSES)
        thinking, text, *calls = (list(first)[-1].response if stream else first).output
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Rain"} for item in calls]
    history = [*HELLO, reference(thinking.id), {"id": text.id}, calls[0], reference(calls[1].id), *results]
    with saying(server, "Rainy.") as prompts:
        server.openai.responses.create(input=history, **RESPONSES)
    assert prompts == [SECOND_PROMPT]


def test_what_cannot_be_referred_to(server):
    with saying(server, "Yes."):
        kept, unstored = (create(server, store=store).json() for store in (True, False))
    item_id = kept["output"][0]["id"]
    assert create(server, input=[*HELLO, reference(item_id), *HELLO]).is_success
    for key, ids, words in [
        ("other", [item_id], "input[1] refers to an item that is not stored"),
        ("none", [unstored["output"][0]["id"]], "not stored"),
        ("none", [kept["id"]], "not stored"),
        ("none", [item_id, item_id], "more than once"),
        ("none", [None], "input[1].id is missing"),
    ]:
        assert words in create(server, key, input=[*HELLO, *map(reference, ids)]).json()["error"]["message"]
    assert "not stored" in create(server, previous_response_id=item_id).text


def test_one_key_cannot_push_out_anothers_conversation(server, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_CHARACTERS", 20_000)
    mine = create(server, input="a" * 100).json()["id"]
    # The result's id is stored, and is not in the prompt.
    large = [*HELLO, {"type": "function_call_output", "call_id": "b" * 5000, "output": ""}]
    theirs = [create(server, "other", input=large).json()["id"] for _ in range(5)]
    assert create(server, previous_response_id=mine, store=False).is_success
    found = [create(server, "other", previous_response_id=one, store=False).is_success for one in theirs]
    assert (found[0], found[-1]) == (False, True)


def test_a_long_conversations_first_items_outlast_the_copies_of_that_conversation(server, monkeypatch):
    monkeypatch.setattr(response_store, "MAX_STORED_CHARACTERS", 20_000)
    history = []
    with saying(server, "Yes."):
        for _ in range(12):
            history += HELLO
            response = create(server, input=history)
            assert response.is_success
            history.append(reference(response.json()["output"][0]["id"]))
