"""Parsing a model's text, in every family's format, wherever the text is cut into pieces."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.chat.calls import CALL_FORMATS
from paceline.chat.conversation import Function
from paceline.chat.reply import Reply, ReplyFormat
from paceline.loader.thinking import THINKING_FORMATS, Thinking

PROPERTIES = {
    "s": {"type": "string"},
    "x": {"type": "integer"},
    "o": {"anyOf": [{"$ref": "#/$defs/S"}, {"type": "null"}]},
}
FUNCTIONS = {"f": Function("f", None, {"properties": PROPERTIES, "$defs": {"S": {"enum": ["1", "2"]}}})}
F = '{"name": "f", "arguments": {"x": 1}}'
CALL = "f", '{"x": 1}'
# For each kind: the format of its calls, its template, the format of its thinking, and how a reply begins.
KINDS = {
    "hermes": ("hermes", "<tool_call>", "qwen3", Thinking.OPTIONAL),
    "taught": ("hermes", "", "qwen3", Thinking.OFF),
    "llama": ("llama3_json", "", "qwen3", Thinking.OFF),
    "xml": ("qwen3_coder", "", "qwen3", Thinking.OFF),
    "open": ("qwen3_coder", "", "qwen3", Thinking.OPEN),
    "gemma": ("gemma4", "", "gemma4", Thinking.OPTIONAL),
    "mistral": ("mistral", "[ARGS]", "mistral", Thinking.OPTIONAL),
    "nemo": ("mistral", "", "mistral", Thinking.OFF),
}


def reply_format(kind):
    calls, template, thinking, mode = KINDS[kind]
    return ReplyFormat(
        calls=CALL_FORMATS[calls](template),
        functions=FUNCTIONS,
        thinking=THINKING_FORMATS[thinking],
        thinking_mode=mode,
    )


def parse(kind, text, cuts=(), is_cut=False):
    """Reasoning comes as a list of one text, a call as a pair, and text as itself."""
    reply, edges, streamed = Reply(reply_format(kind)), [0, *sorted(cuts), len(text)], []
    for at, (start, end) in enumerate(pairwise(edges), 2):
        for delta in reply.add(text[start:end], is_last=at == len(edges), is_cut=is_cut and at == len(edges)):
            streamed += [""] * delta.is_first
            streamed[-1] += delta.text
    assert streamed == [part.text for part in reply.parts]
    return [
        {"text": one.text, "reasoning": [one.text], "call": (one.name, one.text)}[one.kind]
        for one in reply.complete_parts
    ]


def xml(*pairs):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("hermes", "<think>\na\n\nb\n</think>\n\nc \n", [["a\n\nb"], "c \n"]),
        ("hermes", "<think>\n\n</think>\n\nc", ["c"]),
        ("hermes", " c <think>a</think>", [" c <think>a</think>"]),
        ("hermes", "<think>cut </thi", [["cut </thi"]]),
        ("hermes", "<thi", ["<thi"]),
        ("open", "a</think>b</think>", [["a"], "b</think>"]),
        ("hermes", "a < b \n", ["a < b \n"]),
        ("hermes", f"Well.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{F}</tool_call>\n", ["Well.", CALL, CALL]),
        ("hermes", f"<tool_call>[{F}, {F}]", [CALL, CALL]),
        ("hermes", '<tool_call>{"arguments": "{\\"x\\":1}", "name": "f"}</tool_call>', [CALL]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"s": "\\"}\n</tool_call>"}}',
            [("f", '{"s": "\\"}\\n</tool_call>"}')],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": 1}\n</tool_call>', [CALL]),
        ("hermes", f"<tool_call>{{oops</tool_call> <tool_call>{F}</tool_call>", ["<tool_call>{oops</tool_call>", CALL]),
        ("hermes", "It begins with <tool_call>", ["It begins with <tool_call>"]),
        ("hermes", f"<think>So:\n<tool_call>{F}</tool_call>\n</think>", [["So:"], CALL]),
        ("hermes", F, [F]),
        ("taught", F, [CALL]),
        ("taught", f"<tool_call>{F}</tool_call>", [CALL]),
        ("llama", '<|python_tag|>{"name": "f", "parameters": {"x": 1}}; ' + F, [CALL, CALL]),
        ("llama", '{"name": "Paris"}', ['{"name": "Paris"}']),
        ("llama", f"Use {F}", [f"Use {F}"]),
        (
            "xml",
            "So.\n\n" + xml(("s", 7), ("x", 7), ("o", 1), ("other", "True")),
            ["So.", ("f", '{"s": "7", "x": 7, "o": "1", "other": true}')],
        ),
        (
            "xml",
            xml(("s", ' a\n"b" \n'), ("x", "many"), ("o", "None")),
            [("f", '{"s": " a\\n\\"b\\" \\n", "x": "many", "o": null}')],
        ),
        ("xml", "<function=f><parameter=x>1</parameter></function>", [CALL]),
        ("xml", "<tool_call>\n<function=f>\n<parameter=x>\n1\n</function>\n</tool_call>", [CALL]),
        ("open", f"Hm.\n{xml(('x', 1))}", [["Hm."], CALL]),
        (
            "gemma",
            '<|channel>thought\nHm.<channel|><|tool_call>call:f{s:<|"|>a,}<|"|>,o:{k:[1.5,true,None]}}<tool_call|>',
            [["Hm."], ("f", '{"s": "a,}", "o": {"k": [1.5, true, null]}}')],
        ),
        ("gemma", '<|tool_call>call:f{o:{"k": ["a"]}}<tool_call|>', [("f", '{"o": {"k": ["a"]}}')]),
        (
            "mistral",
            '[THINK]Hm.[/THINK][TOOL_CALLS]f[ARGS]{"x": 1}[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"x": 1}',
            [["Hm."], CALL, CALL],
        ),
        ("nemo", '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}, "id": "abcdefghi"}]', [CALL]),
    ],
)
def test_known_answers_at_every_cut(kind, text, expected):
    for cuts in [(), range(len(text) + 1), *([cut] for cut in range(len(text) + 1))]:
        assert parse(kind, text, cuts) == expected


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
def test_a_limit_inside_a_second_call_leaves_the_first_and_no_markup(kind):
    calls = reply_format(kind).calls
    call = calls.write("f", {"x": 1})
    for length in range(len(call)):
        assert parse(kind, call + calls.separator + call[:length], is_cut=True) in ([CALL], [CALL, CALL]), length


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", F, "<", "</t", "{", "}", '"', ";"]
FRAGMENTS += [" ", "\n", "a", "[", ":", "<function=f>", "<parameter=s>", "</parameter>", "<|tool_call>call:f{", '<|"|>']
FRAGMENTS += ["[TOOL_CALLS]", "[ARGS]", '{"name": "f", "arguments": {', "\\"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=200)
@given(text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join), is_cut=st.booleans(), data=st.data())
def test_any_text_gives_one_result_wherever_it_is_cut(kind, text, is_cut, data):
    cuts = data.draw(st.lists(st.integers(0, len(text)), max_size=6))
    assert (
        parse(kind, text, cuts, is_cut)
        == parse(kind, text, range(len(text) + 1), is_cut)
        == parse(kind, text, (), is_cut)
    )


WORDS = st.text('ab "\\\n{}[],:é', max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b_c"]), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
@settings(max_examples=50)
@given(text=WORDS, value=VALUES)
def test_what_a_format_writes_it_reads(kind, text, value):
    arguments = {"s": text, "nested": [value]}
    ((name, parsed),) = parse(kind, reply_format(kind).calls.write("f", arguments))
    assert (name, json.loads(parsed)) == ("f", arguments)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
def test_text_and_arguments_are_not_held_back(kind):
    assert [delta.text for delta in Reply(reply_format(kind)).add("Hello there")] == ["Hello there"]
    call = reply_format(kind).calls.write("f", {"s": "a long text"})
    deltas = Reply(reply_format(kind)).add(call[: call.index("text")])
    assert "".join(delta.text for delta in deltas) == '{"s": "a long '
