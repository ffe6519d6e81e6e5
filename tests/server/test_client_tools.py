"""Each tool that a client runs is shown to the model, and is called in the form that the official SDK has for it."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server import test_agents
from tests.server.servers import HELLO, NAME, events
from tests.server.test_agents import PARAMETERS, saying

server = test_agents.server

WEATHER = {"type": "function", "name": "weather", "parameters": PARAMETERS}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /a/"}}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": PARAMETERS}
EDIT = {"type": "update_file", "path": "a", "diff": "+b"}
OSLO = {"city": "Oslo"}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "About the sky.", "tools": list(tools)}


def call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def respond(server, *, stream=False, **fields):
    response = server.http.post("/v1/responses", json={"input": HELLO, "stream": stream} | fields)
    assert response.is_success, response.text
    if not stream:
        Response.model_validate(response.json())
        return response.json()
    seen = [json.loads(line.removeprefix("data: ")) for line in response.text.splitlines() if line.startswith("data")]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(seen)
    added, done = ([one["item"] for one in seen if one["type"].endswith(f"item.{end}")] for end in ("added", "done"))
    assert done == seen[-1]["response"]["output"]
    assert [(item["id"], item.get("namespace")) for item in added] == [
        (one["id"], one.get("namespace")) for one in done
    ]
    return seen[-1]["response"]


# The tool, its name and arguments for the model, the fields of the call's item, and the item with its result.
TOOLS = [
    (
        namespace("mcp__sky", WEATHER),
        ("mcp__sky__weather", OSLO),
        {"type": "function_call", "namespace": "mcp__sky", "name": "weather", "arguments": json.dumps(OSLO)},
        {"type": "function_call_output", "output": "Rain"},
    ),
    (
        namespace("mcp__sky__", PATCH),
        ("mcp__sky__patch", {"input": 'a "b"\nc'}),
        {"type": "custom_tool_call", "namespace": "mcp__sky__", "name": "patch", "input": 'a "b"\nc'},
        {"type": "custom_tool_call_output", "output": "Rain"},
    ),
    (
        {"type": "local_shell"},
        ("local_shell", {"command": ["ls"]}),
        {"type": "local_shell_call", "action": {"type": "exec", "command": ["ls"], "env": {}}},
        {"type": "local_shell_call_output", "output": "Rain"},
    ),
    (
        {"type": "shell"},
        ("shell", {"commands": ["ls"]}),
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [{"stdout": "Rain", "stderr": "", "outcome": {"type": "timeout"}}]},
    ),
    (
        {"type": "apply_patch"},
        ("apply_patch", EDIT),
        {"type": "apply_patch_call", "operation": EDIT},
        {"type": "apply_patch_call_output", "status": "failed", "output": "Rain"},
    ),
    (
        SEARCH,
        ("tool_search", OSLO),
        {"type": "tool_search_call", "execution": "client", "arguments": OSLO},
        {"type": "tool_search_output", "tools": [WEATHER | {"name": "Rain"}]},
    ),
]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tool", "written", "fields", "result"), TOOLS, ids=[case[1][0] for case in TOOLS])
def test_a_loop_in_responses(server, tool, written, fields, result, stream):
    with saying(server, f"{call(*written)}\n{call('weather', OSLO)}") as prompts:
        first = respond(server, tools=[tool, WEATHER], stream=stream)
    item, plain = first["output"]
    assert prompts[0].startswith(f"[{written[0]}][weather]")
    assert {name: item[name] for name in fields} == fields
    assert (plain["name"], "namespace" in plain) == ("weather", False)
    results = [result | {"call_id": item["call_id"]}]
    with saying(server, "Rainy.") as prompts:
        respond(server, tools=[tool, WEATHER], input=[*HELLO, item, plain, *results])
        respond(server, tools=[tool, WEATHER], input=results, previous_response_id=first["id"])
    assert prompts[0] == prompts[1]
    assert "Rain" in prompts[0].partition(f"({json.dumps(written[1])})")[2]


def test_tools_of_one_name_stay_apart_and_a_name_that_is_clear_needs_no_namespace(server):
    tools = [namespace("a", WEATHER), namespace("b", WEATHER, PATCH), WEATHER | {"name": "a__weather"}]
    names = "a__weather", "a__weather_", "b__weather"
    with saying(server, "\n".join([*(call(name, OSLO) for name in names), call("patch", {"input": "a"})])):
        items = respond(server, tools=tools)["output"]
    found = [(item.get("namespace"), item["name"]) for item in items]
    assert found == [(None, "a__weather"), ("a", "weather"), ("b", "weather"), ("b", "patch")]


def test_tools_that_come_in_the_input_and_choices_among_them(server):
    flag = {"type": "object", "properties": {"on": {"type": "boolean"}}, "additionalProperties": False}
    tools = [namespace("a", {"type": "function", "name": "f", "parameters": flag}), WEATHER]
    fields = {"input": [{"type": "additional_tools", "role": "developer", "tools": tools}, *HELLO]}
    fields |= {"reasoning": {"effort": "none"}, "parallel_tool_calls": False}
    named = {"type": "function", "name": "f"}
    for choice in named, {"type": "allowed_tools", "mode": "required", "tools": [named]}:
        (item,) = respond(server, tool_choice=choice, **fields)["output"]
        assert (item["namespace"], item["name"]) == ("a", "f")


def test_hosted_tools_are_left_out_and_the_limit_counts_each_tool_of_a_namespace(server):
    hosted = [{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "tool_search"}]
    with saying(server, "No.") as prompts:
        respond(server, tools=hosted)
    assert prompts[0].startswith("<|turn|>")
    many = namespace("a", *(WEATHER | {"name": f"f{index}"} for index in range(513)))
    with pytest.raises(openai.BadRequestError, match="513 tools"):
        server.openai.responses.create(model=NAME, input="a", tools=[many])


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_call_that_is_cut_short_is_not_issued(server, stream):
    with saying(server, call("patch", {"input": "a long patch"})):
        assert respond(server, tools=[PATCH], stream=stream, max_output_tokens=55)["output"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_in_chat_completions(server, stream):
    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    with saying(server, call("patch", {"input": "a\nb"})):
        response = server.chat(tools=tools, stream=stream)
    messages = [chunk["choices"][0]["delta"] for chunk in events(response)] if stream else None
    (made,) = [
        one
        for message in messages or [response.json()["choices"][0]["message"]]
        for one in message.get("tool_calls", ())
    ]
    assert (made["type"], made["custom"]) == ("custom", {"name": "patch", "input": "a\nb"})
    with saying(server, "Done.") as prompts:
        server.chat(
            [*HELLO, {"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "ok"}], tools=tools
        )
    assert '({"input": "a\\nb"})' in prompts[0]


def test_the_tools_that_anthropic_defines(server):
    names = {
        "bash_20250124": "bash",
        "text_editor_20250728": "str_replace_based_edit_tool",
        "memory_20250818": "memory",
    }
    arguments = {"command": "view", "path": "a", "view_range": [1, 2]}
    with saying(server, call("str_replace_based_edit_tool", arguments)) as prompts:
        tools = [{"type": kind, "name": name} for kind, name in names.items()]
        (block,) = server.anthropic.messages.create(model=NAME, max_tokens=300, messages=HELLO, tools=tools).content
    assert prompts[0].startswith("[bash][str_replace_based_edit_tool][memory]")
    assert block.input == arguments
