"""However a tool's schema is composed, the grammar, the types of the arguments and the prompt agree with jsonschema."""

import json
import random

import jsonschema
import numpy as np
import pytest

from paceline import OptionError
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Conversation, Function, Turn
from paceline.chat.reply import Reply
from tests.chat.models import processor_with
from tests.checkpoints import EOS, TEMPLATE
from tests.engines import greedy

FORMATS = ["qwen3_coder", "gemma4", "olmo3", "hermes"]
STRING, SMALL = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 5}


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


PAIR = closed(a=STRING, n=SMALL)
# Each schema, with arguments that fit it and arguments that do not.
CASES = {
    "a reference": ({"$ref": "#/$defs/A", "$defs": {"A": PAIR}}, {"a": "7", "n": 3}, {"a": "7"}),
    "allOf": (
        {
            "allOf": [{"$ref": "#/definitions/a~1b"}, {"properties": {"n": {"maximum": 2}}}],
            "definitions": {"a/b": PAIR},
        },
        {"a": "true", "n": 2},
        {"a": "true", "n": 3},
    ),
    "a union whose tag comes last": (
        {"oneOf": [closed(a=SMALL, kind={"const": "n"}), closed(a=STRING, kind={"const": "s"})]},
        {"a": "3", "kind": "s"},
        {"a": "x", "kind": "n"},
    ),
    "one of two properties": (
        closed([], a=STRING, n=SMALL) | {"anyOf": [{"required": ["a"]}, {"required": ["n"]}]},
        {"n": 1},
        {},
    ),
    "further properties": (
        {"properties": {"a": SMALL}, "required": ["b"], "additionalProperties": STRING},
        {"a": 1, "b": "2", "c": "3"},
        {"a": 1},
    ),
    "patterns of names": (
        {"patternProperties": {"^n_[a-z]$": SMALL, "^s_[a-z]$": STRING}, "additionalProperties": False},
        {"n_a": 1, "s_a": "1"},
        {"other": 1},
    ),
    "at least one property": (closed([], a=SMALL, b=SMALL) | {"minProperties": 1}, {"b": 1}, {}),
    "at most one property": (closed([], a=SMALL, b=SMALL) | {"maxProperties": 1}, {}, {"a": 1, "b": 1}),
    "a reference to a sibling": (closed(a=STRING, b={"$ref": "#/properties/a"}), {"a": "1", "b": "2"}, {"a": "1"}),
    "recursion": (
        closed(["n"], n=SMALL, rest={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
        {"n": 1, "rest": [{"n": 2, "rest": []}]},
        {"n": 1, "rest": [{"n": 9}]},
    ),
    "a long union": (
        closed(a={"anyOf": [{"type": "null"}, {"type": "boolean"}, SMALL, PAIR, {"enum": ["9", "x"]}]}),
        {"a": "9"},
        {"a": "y"},
    ),
    "listed values behind a reference": (
        closed(a={"$ref": "#/$defs/E"}, b={"const": "1"}, c={"enum": [{"k": 1}, [2]]})
        | {"$defs": {"E": {"type": "string", "enum": ["1", "22", 3], "maxLength": 1}}},
        {"a": "1", "b": "1", "c": {"k": 1}},
        {"a": "22", "b": "1", "c": [2]},
    ),
    "strings with bounds": (
        closed(a=STRING | {"pattern": "^[0-9/]+$|^x", "maxLength": 3}, b={"type": ["string", "null"], "minLength": 2}),
        {"a": "1/2", "b": None},
        {"a": "1234", "b": None},
    ),
    "a long string with markup": (
        closed(a=STRING | {"minLength": 1, "maxLength": 100_000}),
        {"a": "<p>\n</p>\n</parameter"},
        {"a": ""},
    ),
    "formats": (
        closed(**{name[:2] + name[-1]: STRING | {"format": name} for name in ("date", "ipv4", "ipv6", "uuid")}),
        {"dae": "2024-02-29", "ip4": "10.0.0.1", "ip6": "a::1", "uud": "01234567-89ab-cdef-0123-456789abcdef"},
        {"dae": "2023-02-30", "ip4": "10.0.0.1", "ip6": "a::1", "uud": "01234567-89ab-cdef-0123-456789abcdef"},
    ),
    "any value": (closed(a={}, b={"type": "object"}), {"a": '"q"', "b": {"k": [1, "x", {}]}}, {"a": 1, "b": []}),
    "a property that nothing fits": (
        closed(["b"], a={"type": "integer", "enum": ["1"]}, b=SMALL),
        {"b": 1},
        {"a": 1, "b": 1},
    ),
}


@pytest.fixture(scope="module", params=[0, 1], ids=["text", "tokens"])
def processor(request, models, tmp_path_factory):
    listing = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
    return processor_with(models[request.param], listing + TEMPLATE, tmp_path_factory.mktemp("t"))


class Tool:
    def __init__(self, processor, name, parameters, *, is_strict=False, **fields):
        fields = fields or {"requires_call": True, "required_name": "f"}
        conversation = Conversation(
            turns=[Turn("user", "Hi")], functions=[Function("f", None, parameters, is_strict)], **fields
        )
        _, specs, self.reply_format = ChatFormat(processor, name).prepare(conversation, greedy(9))
        self.new_grammar = lambda: processor.requests_for(specs)[0].sampler.grammar
        self.tokenizer = processor.tokenizer

    def allows_text(self, text):
        grammar = self.new_grammar()
        for token in [*self.tokenizer.encode(text), EOS]:
            if not grammar.allows([token]):
                return False
            grammar.commit(token)
        return True

    def allows(self, arguments):
        return self.allows_text(self.reply_format.calls.write([("f", arguments)]))

    def read(self, text):
        reply = Reply(self.reply_format)
        reply.add(text, is_last=True)
        (part,) = reply.parts
        return json.loads(part.text)

    def random_call(self, seed):
        """Takes random tokens that the grammar allows, and is quick to close a free text."""
        rng, grammar, tokens, plan = random.Random(seed), self.new_grammar(), [], []
        closers = ["\n</parameter>\n", '<|"|>', '"', ">\n", ":", "="]
        exponent, digit = self.tokenizer.encode("E1")
        while not tokens or tokens[-1] != EOS:
            bits = np.unpackbits(np.frombuffer(grammar.mask(()), np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits).tolist()
            if len(allowed) > 100 and not plan:
                plan = self.tokenizer.encode(rng.choice(["ab", "7", ""]) + rng.choice(closers))
            if len(allowed) < 20 and {exponent, digit} <= set(allowed):  # which could overflow a float
                allowed = [token for token in allowed if self.tokenizer.decode([token]) not in ("e", "E")]
            token = plan.pop(0) if plan else None
            tokens.append(token if token in allowed else rng.choice(allowed))
            grammar.commit(tokens[-1])
        return self.tokenizer.decode(tokens)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", FORMATS[:-1])
def test_the_grammar_allows_what_fits_and_it_is_read_in_its_types(processor, name, case):
    parameters, fitting, unfitting = CASES[case]
    validator = jsonschema.Draft202012Validator(parameters, format_checker=jsonschema.FormatChecker())
    tool = Tool(processor, name, parameters, is_strict=True)
    assert (validator.is_valid(fitting), validator.is_valid(unfitting)) == (True, False)
    assert (tool.allows(fitting), tool.allows(unfitting)) == (True, False)
    assert tool.read(tool.reply_format.calls.write([("f", fitting)])) == fitting
    for seed in range(3):
        validator.validate(tool.read(tool.random_call(seed)))


OVERLAPPING = {"type": "object", "patternProperties": {"^a": SMALL, "b$": SMALL}}


@pytest.mark.parametrize(
    ("loose", "value"),
    [
        (OVERLAPPING, {"ab": 1}),
        ({"allOf": [{"patternProperties": {key: SMALL}} for key in ("^a", "b$")], "type": "object"}, {"ab": 1}),
        ({"type": "array", "items": {"$ref": "#/$defs/loose"}}, [{"ab": 1}]),
        ({"type": "string", "pattern": "^(?!x)"}, "a"),
        ({"type": "integer", "enum": ["1"]}, 1),
        ({"type": "float"}, 1.5),
        ({"$ref": "https://example.com/schema"}, 1),
        ({"type": "object", "properties": dict.fromkeys(map(str, range(40)), SMALL), "minProperties": 1}, {"1": 1}),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("name", FORMATS)
def test_only_what_cannot_be_enforced_is_relaxed(processor, name, loose, value):
    parameters = closed(age=SMALL, code=STRING | {"pattern": "^a$"}, loose=loose) | {"$defs": {"loose": OVERLAPPING}}
    tool, arguments = Tool(processor, name, parameters), {"age": 5, "code": "a", "loose": value}
    assert [tool.allows(arguments | change) for change in ({}, {"age": 250}, {"code": "b"})] == [True, False, False]
    with pytest.raises(OptionError, match="the tool 'f' cannot be enforced"):
        Tool(processor, name, parameters, is_strict=True)


def test_a_strict_tool_is_enforced_however_its_call_opens(processor):
    tool = Tool(processor, "qwen3_coder", closed(n=SMALL), is_strict=True, requires_call=False)
    for number in 5, 250:
        call = tool.reply_format.calls.write([("f", {"n": number})])
        bare = call.removeprefix("<tool_call>\n")
        assert {tool.allows_text(text) for text in (call, bare, f"So:\n {bare}")} == {number == 5}
    spelled = [token for character in call for token in tool.tokenizer.encode(character)]
    assert not tool.new_grammar().allows(spelled)
    reply = Reply(tool.reply_format)
    reply.add(f"As in {bare}", is_last=True)
    assert not reply.has_calls


def optional(count):
    return closed([], **{f"p{number:04}": SMALL for number in range(count)})


@pytest.mark.parametrize("name", FORMATS)
def test_an_object_at_the_limit_works_and_a_larger_one_is_refused_at_once(processor, name):
    assert Tool(processor, name, optional(500)).allows({"p0000": 1, "p0001": 1, "p0499": 1})
    halves = {"allOf": [{"properties": {f"{half}{n}": SMALL for n in range(300)}} for half in "ab"]}
    for parameters, words in (
        (optional(501), "501 optional properties in one object, and the limit is 500"),
        ({"patternProperties": {f"^{n}$": SMALL for n in range(65)}}, "65 different patternProperties"),
        (halves, "600 optional properties"),
        (optional(10_000), "10,000 properties, and the limit is 5,000"),
    ):
        with pytest.raises(OptionError, match=words):
            Tool(processor, name, parameters)


# Like Gemma 4's, it prints only some keywords, and takes a property named like one for that keyword.
ITEMIZING = (
    "{% macro show(s) %}{{ s.type | upper }} {{ s.description }} {{ s.enum }}"
    "{% for k, v in (s.properties or {}).items() %}"
    "{% if k not in ['description', 'type'] %}{{ k }}:({{ show(v) }}){% endif %}{% endfor %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    "{% for k, v in t.function.parameters.properties.items() if k != 'type' %}{{ k }}:({{ show(v) }}){% endfor %}"
    "{% endfor %}"
)


def prompt_with(model, source, folder, parameters):
    processor = processor_with(model, source + TEMPLATE, folder)
    conversation = Conversation(turns=[Turn("user", "Hi")], functions=[Function("f", "Does it.", parameters)])
    return processor.tokenizer.decode(ChatFormat(processor).encode(conversation))


def test_a_template_that_prints_keyword_by_keyword_shows_the_whole_schema(models, tmp_path):
    place = closed(street=STRING | {"description": "With its number."}, within={"$ref": "#/$defs/Place"})
    arguments = closed(
        home={"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        size={"anyOf": [SMALL, {"enum": ["huge"]}]},
        type={"const": "parcel"},
    )
    parameters = {"$ref": "#/$defs/Arguments", "$defs": {"Place": place, "Arguments": arguments}}
    prompt = prompt_with(models[0], ITEMIZING, tmp_path, parameters)
    for text in "home:(OBJECT", "street:(STRING With its number.", '"sameAs": "home"', '"maximum": 5', "huge", "parcel":
        assert text in prompt
    assert "$ref" not in prompt
    assert json.dumps(parameters) in prompt_with(models[0], "{{ tools | tojson if tools }}", tmp_path, parameters)


def test_references_cannot_make_a_short_schema_vast(models, tmp_path):
    definitions = {str(n): closed(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}) for n in range(25)}
    parameters = {"$ref": "#/$defs/0", "$defs": definitions | {"25": SMALL}}
    assert len(prompt_with(models[0], ITEMIZING, tmp_path, parameters)) < 3 * len(json.dumps(parameters))
    unions = {"allOf": [{"anyOf": [{"required": [f"{key}{n}"]} for key in "ab"]} for n in range(30)]}
    with pytest.raises(OptionError, match="cannot be enforced"):
        Tool(processor_with(models[0], ITEMIZING + TEMPLATE, tmp_path), "gemma4", unions, is_strict=True)
