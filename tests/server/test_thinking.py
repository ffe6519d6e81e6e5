"""Turning thinking on and off in `generate`, `chat` and `serve`, with a chat template that behaves like SmolLM3's."""

import json

import pytest

from tests.engines import runtime_with
from tests.server.servers import HELLO, events, serving
from tests.server.thinker import WITH_THINKING, WITHOUT_THINKING


def with_system(text):
    return [{"role": "system", "content": text}, *HELLO]


@pytest.fixture(scope="module")
def server(thinker):
    with serving(runtime_with(thinker)) as running:
        yield running


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, "hm"),
        ({"reasoning_effort": "high"}, "hm"),
        ({"reasoning_effort": "none"}, ""),
        ({"chat_template_kwargs": {"enable_thinking": False}}, ""),
        ({"messages": with_system("Be brief. /no_think")}, ""),
        ({"messages": with_system("/think"), "reasoning_effort": "none"}, "hm"),
    ],
)
def test_the_server_separates_reasoning_from_content_however_thinking_is_switched(server, fields, reasoning):
    message = server.chat(**fields).json()["choices"][0]["message"]
    assert (message.get("reasoning", ""), message["content"]) == (reasoning, "ok")

    deltas = [chunk["choices"][0]["delta"] for chunk in events(server.chat(**fields, stream=True))]
    assert "".join(delta.get("reasoning", "") for delta in deltas) == reasoning
    assert "".join(delta.get("content", "") for delta in deltas) == "ok"


@pytest.mark.parametrize(("flags", "expected"), [([], WITH_THINKING), (["--system", "/no_think"], WITHOUT_THINKING)])
def test_the_system_message_switches_thinking_in_every_turn_of_a_chat(cli, thinker, flags, expected):
    done = cli("chat", thinker, *flags, stdin=b"one\ntwo\n")
    assert (done.status, done.out) == (0, f"{expected}\n" * 2)


def test_generate_thinks_unless_a_batch_line_turns_it_off(cli, thinker, tmp_path):
    assert cli("generate", thinker, "Hello").out == f"{WITH_THINKING}\n"

    lines = [{"prompt": "Hello"}, {"messages": with_system("/no_think")}]
    (tmp_path / "input.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    results = map(json.loads, cli("generate", thinker, "--input", tmp_path / "input.jsonl").out.splitlines())
    assert {result["line"]: result["text"] for result in results} == {1: WITH_THINKING, 2: WITHOUT_THINKING}


@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [("m", "hm", "ok"), ("\n", "hm", "ok"), ("<", "hm", "ok"), (["h", "k"], "hm", "o"), ("</think>", "hm", "")],
)
def test_stops_apply_to_the_answer(server, stop, reasoning, content):
    message = server.chat(stop=stop).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"] or "") == (reasoning, content)
    deltas = [chunk["choices"][0]["delta"] for chunk in events(server.chat(stop=stop, stream=True))]
    assert "".join(delta.get("content", "") for delta in deltas) == content
    assert server.chat(stop="k", reasoning_effort="none").json()["choices"][0]["message"]["content"] == "o"


@pytest.mark.parametrize(("budget", "reasoning"), [(0, ""), (1, "h"), (2, "hm"), (9, "hm")])
def test_the_thinking_is_closed_at_its_budget(server, budget, reasoning):
    message = server.chat(thinking_token_budget=budget).json()["choices"][0]["message"]
    assert (message.get("reasoning", ""), message["content"]) == (reasoning, "ok")
    body = {"messages": HELLO, "temperature": 0, "thinking": {"type": "enabled", "budget_tokens": budget}}
    blocks = server.http.post("/v1/messages", json=body).json()["content"]
    assert [block.get("thinking") or block["text"] for block in blocks] == list(filter(None, [reasoning, "ok"]))
