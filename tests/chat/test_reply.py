"""Parsing a model's text, in every family's format, wherever the text is cut into pieces."""

import ast
import json
import random
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.chat.calls import CALL_FORMATS
from paceline.chat.conversation import Function
from paceline.chat.reply import Reply
from paceline.chat.reply_parser import ReplyFormat
from paceline.loader.thinking import THINKING_FORMATS, Thinking

PROPERTIES = {
    "s": {"type": "string"},
    "t": {"type": "string"},
    "x": {"type": "integer"},
    "nested": {"type": "array"},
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
    "granite": ("granite", "", "qwen3", Thinking.OPTIONAL),
    "granite3.3": ("granite", "", "granite3.3", Thinking.OPTIONAL),
    "olmo": ("olmo3", "", "qwen3", Thinking.OPTIONAL),
    "harmony": ("openai", "", "openai_gptoss", Thinking.OPTIONAL),
}
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
TO_F = "<|channel|>commentary to=functions.f<|message|>"


def reply_format(kind):
    calls, template, thinking, mode = KINDS[kind]
    return ReplyFormat(
        calls=CALL_FORMATS[calls](template),
        functions=FUNCTIONS,
        thinking=THINKING_FORMATS[thinking],
        thinking_mode=mode,
    )


def parse(kind, text, cuts=(), is_cut=False, **changes):
    """Reasoning comes as a list of one text, a call as a pair, and text as itself."""
    reply, edges, streamed = Reply(replace(reply_format(kind), **changes)), [0, *sorted(cuts), len(text)], []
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
        ("granite3.3", "<think>a</think>\n<response>\nb </response> c\n</response>\n", [["a"], "b </response> c"]),
        ("granite3.3", "<think>a</think><res>b</response>", [["a"], "<res>b</response>"]),
        ("granite3.3", "<response>b</response>", ["<response>b</response>"]),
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
        ("hermes", f"<think>So:\n<tool_call>{F}</tool_call>\n</think>", [[f"So:\n<tool_call>{F}</tool_call>"]]),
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
        ("xml", xml(("x", 1), ("x", 1)), [("f", '{"x": 1, "x": 1}')]),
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
        ("granite", f"<|tool_call|>[{F}, {F}]", [CALL, CALL]),
        ("granite", 'So.\n<tool_call>[\n  {"arguments": {"x": 1}, "name": "f"}\n]</tool_call>', ["So.", CALL]),
        ("granite", f"<|tool_call|><tool_call>[{F}]", [CALL]),
        ("granite", f"[{F}]", [CALL]),
        ("granite", '[{"name": "Paris"}]', ['[{"name": "Paris"}]']),
        ("olmo", "So. <function_calls>f(x=1)\nf()</function_calls>", ["So.", CALL, ("f", "{}")]),
        ("olmo", "<function_calls>\n[f(x = 1,), f(\n  x=1\n)]\n</function_calls>\nDone.", [CALL, CALL, "Done."]),
        ("olmo", "<function_calls>f(x=1)", [CALL]),
        (
            "olmo",
            "<function_calls>f(s='a\")</function_calls>', max-age=None, o={'k': (true, False)})</function_calls>",
            [("f", '{"s": "a\\")</function_calls>", "max-age": null, "o": {"k": [true, false]}}')],
        ),
        ("olmo", "<function_calls>f(1)</function_calls>", ["<function_calls>f(1)</function_calls>"]),
        ("olmo", "f(x=1)", ["f(x=1)"]),
        ("harmony", f"{ANALYSIS}Hm.\n{NEXT}{FINAL} a < b\n", [["Hm.\n"], " a < b\n"]),
        ("harmony", f"{ANALYSIS}{NEXT}<|channel|>final <|constrain|>json<|message|>{{}}<|end|>", ["{}"]),
        ("harmony", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{COMMENTARY}c{NEXT}{FINAL}d", [["a\nb"], "c\nd"]),
        ("harmony", f'{ANALYSIS}```a{NEXT}{COMMENTARY}So.{NEXT}{TO_F}{{"x": 1}}<|call|>', [["```a"], "So.", CALL]),
        ("harmony", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": 1}', [CALL]),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"x": 1}', [CALL]),
        ("harmony", '<|channel|>analysis to=f code<|message|> {"x": 1}\n', [CALL]),
        ("harmony", TO_F, [("f", "{}")]),
        ("harmony", f"{ANALYSIS}a <|end|> b", [["a <|end|> b"]]),
        ("harmony", f"{FINAL}So:\n```\n{NEXT}{TO_F}{{}}\n```", [f"So:\n```\n{NEXT}{TO_F}{{}}\n```"]),
        ("harmony", f"{FINAL}Use {TO_F}{{}}", [f"Use {TO_F}{{}}"]),
        ("harmony", " to=python<|message|>1 + 1", [" to=python<|message|>1 + 1"]),
        ("harmony", "to=me\nNo header.", ["to=me\nNo header."]),
    ],
)
def test_known_answers_at_every_cut(kind, text, expected):
    for cuts in [(), range(len(text) + 1), *([cut] for cut in range(len(text) + 1))]:
        assert parse(kind, text, cuts) == expected


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
def test_a_limit_inside_a_second_call_leaves_the_first_and_no_markup(kind):
    calls = reply_format(kind).calls
    one, two = (calls.write([("f", {"x": 1})] * count) for count in (1, 2))
    for length in range(len(one), len(two)):
        assert parse(kind, two[:length], is_cut=True) in ([CALL], [CALL, CALL]), length


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", F, "<", "</t", "{", "}", '"', ";"]
FRAGMENTS += [" ", "\n", "a", "[", ":", "<function=f>", "<parameter=s>", "</parameter>", "<|tool_call>call:f{", '<|"|>']
FRAGMENTS += ["[TOOL_CALLS]", "[ARGS]", '{"name": "f", "arguments": {', "\\"]
FRAGMENTS += ["<|tool_call|>", "<function_calls>f(", "</function_calls>", "s=", ")", "'"]
FRAGMENTS += [NEXT, ANALYSIS, FINAL, TO_F, "<|end|>", "<|channel|>"]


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


def at_every_cut(kind, text, is_cut=False, **changes):
    whole = parse(kind, text, (), is_cut, **changes)
    assert parse(kind, text, range(len(text) + 1), is_cut, **changes) == whole
    return whole


THINKERS = ["hermes", "open", "gemma", "mistral", "granite", "olmo"]


def thinking_of(kind):
    """How a reply opens and closes its thinking, and how it writes a call."""
    markers = reply_format(kind).thinking
    opening = "" if kind == "open" else markers.opener + markers.label
    return opening, markers.closer, lambda **arguments: reply_format(kind).calls.write([("f", arguments)])


@pytest.mark.parametrize("kind", THINKERS)
def test_a_call_that_the_model_only_considered_is_thinking(kind):
    opening, closer, call = thinking_of(kind)
    considered = call(s="", t="notes")
    for length in range(1, len(considered) + 1):
        thought = f"Maybe {considered[:length]} No, that would erase it."
        assert parse(kind, f"{opening}{thought}{closer}Shall I?") == [[thought], "Shall I?"]
        assert parse(kind, f"{opening}{thought}{closer}{call(x=1)}") == [[thought], CALL]
        assert parse(kind, f"{opening}{thought}", is_cut=True) == [[thought]]
    assert at_every_cut(kind, f"{opening}{thought}{closer}{call(x=1)}") == [[thought], CALL]


@pytest.mark.parametrize("kind", THINKERS)
def test_thinking_that_never_closes_gives_up_its_last_calls(kind):
    opening, closer, call = thinking_of(kind)
    thought = f"Maybe {call(x=2)} No."
    assert at_every_cut(kind, f"{opening}{thought}\n{call(x=1)}\n{call(x=1)}") == [[thought], CALL, CALL]
    text = f"{opening}Hm.{call(s=closer)}"
    assert at_every_cut(kind, text) == [["Hm."], ("f", json.dumps({"s": closer}))]
    assert [type(part) for part in at_every_cut(kind, text, has_thinking_budget=True)] == [list, str]


@pytest.mark.parametrize("kind", ["hermes", "xml", "gemma", "mistral", "nemo", "granite", "olmo"])
def test_text_about_calls_stays_whole(kind):
    calls = reply_format(kind).calls
    call = calls.write([("f", {"s": "@"})])
    texts = [calls.write([("NAME", {"x": 1})]), f"It is `{call}` here.", f"So:\n```xml\n{call}\n```\nSee?"]
    texts += [f"It opens with {call[:length]} here." for length in range(1, call.index("@"))]
    texts += ["Calls open with `<function=NAME>` here.", "Calls open with\n<function=f> here."]
    for text in texts:
        assert at_every_cut(kind, text) == [text]
    assert at_every_cut(kind, f"```\na\n```\nSee `b`{calls.write([('f', {'x': 1})])}") == ["```\na\n```\nSee `b`", CALL]


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"s": "a",}}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a"}, "x": 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "x": 1}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "a'),
        ("taught", '{"name": "f", "arguments": {"s": "a",}}'),
        ("llama", '{"name": "f", "description": "It is f.", "parameters": {"type": "object"}}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]"a"'),
        ("mistral", "[TOOL_CALLS]f[ARGS]{'s': 'a'}"),
        ("gemma", '<|tool_call>call:f{s:<|"|>a}<tool_call|>'),
        ("xml", "<tool_call>\n<function=f>\n<parameter=s>\na"),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"s": "a",}}]'),
        *(
            ("olmo", f"<function_calls>f({arguments})</function_calls>")
            for arguments in ["s=word", "s='a", "x=1, 2", "x=1 + 2", "s=('a')", "s='a' 'b'", "o={1, 2}", "x=nan"]
        ),
        ("harmony", TO_F + '{"s": "a"}, "x": 1}'),
        ("harmony", TO_F + "*** Begin Patch"),
        ("olmo", "<function_calls>f(nested=" + "[" * 200 + "]" * 200 + ")"),
    ],
)
def test_a_malformed_call_is_text_or_keeps_its_malformed_arguments(kind, text):
    assert at_every_cut(kind, text, holds_calls=True) == [text]
    for part in at_every_cut(kind, text):
        if isinstance(part, tuple):
            with pytest.raises(json.JSONDecodeError):
                json.loads(part[1])


@pytest.mark.parametrize(
    "literal",
    [
        r"""'it\'s "so"\n\t\\ \x41\101\0\u00e9\U0001F600\a'""",
        "'a\\\nb'",
        r"r'\d+\'\n'",
        '"""a "b"\n\'\'\' c"""',
        "['', \"\", (), (1,), [None, True,],]",
        "{1: -2, 'a': {None: +.5, 2.5: 1_000}, 'b': [0x1F, 1e3, 2.]}",
    ],
)
def test_a_python_literal_means_what_it_does_to_python(literal):
    ((_, arguments),) = at_every_cut("olmo", f"<function_calls>f(o={literal})</function_calls>")
    assert json.loads(arguments) == json.loads(json.dumps({"o": ast.literal_eval(literal)}))


def test_jsons_escapes_and_unknown_ones_in_a_python_call():
    ((_, arguments),) = at_every_cut("olmo", r"""<function_calls>f(s="\ud83d\ude00\/", t='C:\dir\Users\é\/')""")
    assert json.loads(arguments) == {"s": "😀/", "t": r"C:\dir\Users\é\/"}


def test_a_limit_leaves_no_part_of_a_harmony_header():
    pieces = [ANALYSIS, "a", "<|end|>", "<|start|>", "assistant", "<|channel|>", "commentary", " to=", "functions.f"]
    for count in range(2, len(pieces) + 1):
        assert at_every_cut("harmony", "".join(pieces[:count]), is_cut=True) == [["a"]]


def test_harmony_goes_on_in_the_message_that_the_prompt_has_begun():
    assert at_every_cut("harmony", f"a{NEXT}{FINAL}b", thinking_mode=Thinking.OPEN) == [["a"], "b"]
    assert at_every_cut("harmony", f" to=f{FINAL}", continues_text=True) == [f" to=f{FINAL}"]


def test_markup_in_structured_output_is_data():
    text = json.dumps({"example": "<function=f></function>"})
    assert at_every_cut("xml", text, has_grammar=True, allows_text_before_calls=False) == [text]
    text = json.dumps([f"{NEXT}{TO_F}{{}}"])
    assert at_every_cut("harmony", FINAL + text, has_grammar=True, allows_text_before_calls=False) == [text]


@pytest.mark.parametrize(
    "text",
    [
        "<function=f>\n<parameter=s>\na\n<parameter=t>\nb\n</parameter>\n</function>",
        "<function=f>\n<parameter=s>\na</parameter>\n<parameter=t>\nb</parameter>\n</function>",
        "<function=f><parameter=s>a</parameter><parameter=t>b</parameter></function>",
        "<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=t>\nb\n</function>",
        "<function=f>\n<parameter=s>\na\n</parameter>\n<parameter=t>\nb\n</parameter>",
        "<function=f>\n  <parameter=s>a</parameter>\n  <parameter=t>b</parameter>\n</function>",
    ],
)
def test_xml_that_is_written_loosely(text):
    call, expected = f"<tool_call>\n{text}\n</tool_call>", ("f", '{"s": "a", "t": "b"}')
    assert at_every_cut("xml", f"{call}\n{call}\n{xml(('x', 1))}") == [expected, expected, CALL]
    assert at_every_cut("xml", f"{call}\nDone.") == [expected, "Done."]


MARKUP = [*FRAGMENTS, "</function>", "<parameter=t>", "<parameter=other>", "<parameter>3</parameter>", "<tool_call|>"]
MARKUP += [
    "<|channel>",
    "<channel|>",
    "[THINK]",
    "[/THINK]",
    "\n",
    "\n",
    "```",
    "`",
    ",",
    "]",
    "é😀",
    "7",
    "null",
    "\t",
]


NUM_EXAMPLES = 250


def random_text(rng, inner_call):
    return "".join(rng.choices([*MARKUP, inner_call], k=rng.randrange(6)))


def random_value(rng, inner_call, depth=0):
    kind = rng.randrange(3 if depth < 2 else 1)
    if kind == 0:
        return rng.choice([None, True, -7, 1.5, random_text(rng, inner_call), random_text(rng, inner_call)])
    values = [random_value(rng, inner_call, depth + 1) for _ in range(rng.randrange(3))]
    return values if kind == 1 else dict(zip(rng.sample(["a", "b c", "xml:lang", "{", ""], 2), values, strict=False))


def spells_the_end_of_a_value(kind, text, inner_call):
    """Two formats escape nothing, so a value that has its own closing and what follows that is written as two."""
    text = text.replace(inner_call, "_")
    if kind == "gemma":
        return re.search(r'<\|"\|>\s*([,}\]]|<tool_call\|>)', text)
    return kind == "xml" and re.search(r"\n</parameter>\n(<parameter=|</function>)", f"\n{text}\n")


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
def test_any_arguments_come_back_as_they_were_written(kind):
    rng, calls = random.Random(0), reply_format(kind).calls
    inner_call = calls.write([("f", {"s": "a", "t": "b", "x": 1})])
    for _ in range(NUM_EXAMPLES):
        written = []
        for _ in range(rng.randint(1, 2)):
            members = [("s", random_text(rng, inner_call)), ("t", random_text(rng, inner_call)), ("x", 7)]
            written.append(dict(rng.sample([*members, ("nested", [random_value(rng, inner_call)])], 4)))
        if any(spells_the_end_of_a_value(kind, text, inner_call) for text in strings_in(written)):
            continue
        text = calls.write([("f", arguments) for arguments in written])
        for cuts in (), rng.sample(range(len(text)), len(text) // 3):
            parts = parse(kind, text, cuts, holds_calls=rng.random() < 0.5)
            assert [(name, json.loads(arguments)) for name, arguments in parts] == [("f", one) for one in written]


def strings_in(value):
    if isinstance(value, dict | list):
        return [
            text for member in (value.values() if isinstance(value, dict) else value) for text in strings_in(member)
        ]
    return [value] if isinstance(value, str) else []


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("xml", "<job><parameter>3</parameter></job>"),
        ("xml", "<job>\n<parameter>\n3\n</parameter>\n</job>"),
        ("xml", "a\n</parameter>\n</function>\n</tool_call>\nb"),
        ("xml", "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"),
        ("gemma", 'a<|"|>, b<|"|>}'),
        ("gemma", 'a<|"|>}<tool_call|> b'),
    ],
)
def test_a_value_may_close_itself_if_the_call_cannot_go_on_from_there(kind, value):
    for arguments in {"s": value}, {"s": value, "t": "a"}, {"s": "a", "t": value}:
        assert at_every_cut(kind, reply_format(kind).calls.write([("f", arguments)])) == [("f", json.dumps(arguments))]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"open"}))
def test_text_and_arguments_are_not_held_back(kind):
    assert [delta.text for delta in Reply(reply_format(kind)).add("Hello there")] == ["Hello there"]
    call = reply_format(kind).calls.write([("f", {"s": "a long text"})])
    deltas = Reply(reply_format(kind)).add(call[: call.index("text")])
    assert "".join(delta.text for delta in deltas) == '{"s": "a long '
