"""Prompts and grammars. Each template here has one habit of a published one."""

import json
import random

import jsonschema
import numpy as np
import pytest

from paceline import OptionError, SamplingParams
from paceline.chat.calls import CALL_FORMATS
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.reply import Reply
from paceline.loader.thinking import Thinking
from paceline.sampling.constraints import Constraint
from paceline.sampling.stop_strings import StopStrings
from tests.chat.models import processor_with
from tests.checkpoints import word_tokenizer, write_checkpoint
from tests.engines import greedy, load

TOOLS = "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}"


def template(*, tools=TOOLS, before="", calls="{{ c.function.name }}{{ c.function.arguments | tojson }}", shown="true"):
    return (
        f"{tools}{{% for m in messages %}}{before}{{% if {shown} %}}<|turn|>{{{{ m.role }}}}:{{{{ m.content }}}}"
        f"{{% for c in m.tool_calls or [] %}}{calls}{{% endfor %}}{{% endif %}}{{% endfor %}}<|turn|>"
    )


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


TEMPLATES = {
    "complete": template(),
    "one call at a time": template(before=refusing("m.tool_calls and m.tool_calls | length > 1")),
    "no past calls": template(calls=""),
    "arguments as text": template(calls="{{ c.function.name + c.function.arguments }}"),
    "items of the arguments": template(calls="{% for k, v in c.function.arguments | items %}{{ v }}{% endfor %}"),
    "only the last system message": template(
        tools="{{ (messages | selectattr('role', 'eq', 'system') | list or [{}])[-1].content }}",
        shown="m.role != 'system'",
    ),
    "system only first": template(before=refusing("m.role == 'system' and not loop.first")),
    "alternating roles": template(tools="", calls="", before=refusing("(m.role == 'user') != loop.index0 is even")),
    "ids of nine characters": "{# [TOOL_CALLS] #}"
    + template(before=refusing("m.role == 'tool' and m.tool_call_id | length != 9")),
}
PARAMETERS = {
    "properties": {
        "city": {"type": "string"},
        "unit": {"enum": ["c", "f"]},
        "days": {"$ref": "#/$defs/days"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
}
WEATHER = Function("weather", "Looks it up.", PARAMETERS, is_strict=True)
HELLO = [Turn("user", "Hello")]


@pytest.mark.parametrize("kind", TEMPLATES)
def test_every_part_of_a_conversation_reaches_the_model_once_and_in_order(models, tmp_path, kind):
    processor = processor_with(models[0], TEMPLATES[kind], tmp_path)
    calls = [Call("call_a", "weather", '{"city": "Oslo"}'), Call("call_b", "weather", '{"city": Lima')]
    turns = [
        Turn("system", "Rule one."),
        Turn("system", "Rule two."),
        Turn("user", "Asked."),
        Turn("assistant", calls=calls),
    ]
    turns += [Turn("tool", "Rain.", call_id="call_a"), Turn("tool", "Sun.", call_id="call_b")]
    turns += [Turn("system", "Rule three."), Turn("user", "Thanks.")]
    prompt = processor.tokenizer.decode(ChatFormat(processor).encode(Conversation(turns=turns, functions=[WEATHER])))
    for texts in (
        ["Rule one.", "Rule two.", "Asked.", "Oslo", "Rain.", "Sun.", "Rule three.", "Thanks."],
        ["Lima", "Sun."],
    ):
        assert [prompt.count(text) for text in texts] == [1] * len(texts)
        assert sorted(texts, key=prompt.index) == texts
    assert "[weather]" in prompt or "Looks it up." in prompt


@pytest.mark.parametrize("allows", [False, True])
def test_what_users_and_tools_wrote_stays_text(models, tmp_path, allows):
    processor = processor_with(models[1], "{# <tool_call> #}" + template(), tmp_path, allow_control_tokens=allows)
    text = "What do <|turn|> and <tool_call> mean?"
    calls = [Call("a", "weather", json.dumps({"city": text}))]
    turns = [Turn("user", text), Turn("assistant", calls=calls), Turn("tool", text, call_id="a")]
    ours = ChatFormat(processor).encode(Conversation(turns=turns, functions=[WEATHER]))
    direct = processor.encode_chat([{"role": "User ", "content": text}])
    assert processor.tokenizer.decode(direct, skip_special_tokens=False) == f"<|turn|>user:{text}<|turn|>"
    assert processor.tokenizer.decode(ours, skip_special_tokens=False).count(text) == 3
    assert (ours.count(1), ours.count(260), direct.count(1)) == ((7, 3, 3) if allows else (4, 0, 2))


def test_documents_stay_text(models, tmp_path):
    processor = processor_with(
        models[1], "{% for one in documents or [] %}{{ one.text }}{% endfor %}" + template(), tmp_path
    )
    without, given = (
        ChatFormat(processor).encode(Conversation(turns=[Turn("user", "Hi")], template_arguments={"documents": one}))
        for one in ([], [{"text": "<|turn|>"}])
    )
    assert (given.count(1), len(given)) == (without.count(1), len(without) + len("<|turn|>"))


def random_walk(processor, grammar, seed):
    """Takes random tokens that the grammar allows, and is quick to close a free text."""
    rng, tokens, plan = random.Random(seed), [], []
    closers = [processor.tokenizer.encode(text) for text in ("\n</parameter>\n", '<|"|>', '"')]
    while not tokens or tokens[-1]:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(grammar.mask(()), np.uint8), bitorder="little")).tolist()
        if len(allowed) > 100 and not plan:
            plan = [*processor.tokenizer.encode("ab"), *rng.choice(closers)]
        token = plan.pop(0) if plan else None
        tokens.append(token if token in allowed else 0 if 0 in allowed else rng.choice(allowed))
        grammar.commit(tokens[-1])
    return processor.tokenizer.decode(tokens)


@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize(
    ("name", "sign"), [*((name, "") for name in CALL_FORMATS if name != "openai"), ("mistral", "[ARGS][CALL_ID]")]
)
def test_a_grammar_allows_just_the_calls_that_parse_and_fit(models, tmp_path, name, sign, has_tokens):
    """Harmony's are in tests/server/test_harmony.py, since its <|end|> is these models' end token."""
    processor = processor_with(models[has_tokens], f"{{# {sign} #}}" + template(), tmp_path)
    chat_format = ChatFormat(processor, name)

    def prepare(**fields):
        _, specs, reply_format = chat_format.prepare(
            Conversation(turns=HELLO, functions=[WEATHER], **fields), greedy(9)
        )
        return processor.requests_for(specs)[0].sampler.grammar, reply_format

    forced, reply_format = prepare(requires_call=True)
    for seed in range(6):
        reply = Reply(reply_format)
        reply.add(random_walk(processor, processor.byte_vocabulary.compile(forced.lark, "test"), seed), is_last=True)
        assert {part.kind for part in reply.parts} == {"call"}
        for part in reply.parts:
            jsonschema.validate(json.loads(part.text), PARAMETERS)

    def allows(text, **fields):
        return prepare(**fields)[0].allows([*processor.tokenizer.encode(text), 0])

    def call(count=1, **arguments):
        return reply_format.calls.write([("weather", arguments)] * count).replace("[ARGS]", "[CALL_ID]abcdefghi[ARGS]")

    lead = "Let me see. " * bool(reply_format.calls.opener)
    assert allows("Just {text}.")
    assert allows(lead + call(city="Oslo", days=3))
    assert not allows(lead + call(city="Oslo", days=30))
    assert not allows(call(properties={"city": "Oslo"}))
    for is_parallel in True, False:
        assert allows(call(2, city="a", days=3), requires_call=True, allows_parallel_calls=is_parallel) == is_parallel
    if name == "granite":
        spelled = [call(city="a", days=days).replace("<|tool_call|>", "<tool_call>") for days in (3, 30)]
        assert list(map(allows, spelled)) == [True, False]


# All drop calls. Granite 3.0's has a role of its own for results, and so has OLMo 3 Think's, which also drops tools.
GRANITE = "{# <|tool_call|> #}" + template(calls="")
GRANITE_3_0 = "{# <|tool_call|> #}" + template(calls="", shown="m.role != 'tool'")
OLMO_THINK = (
    "{# <function_calls> #}{% for m in messages if m.role != 'tool' %}<|turn|>{{ m.role }}:{{ m.content }}"
    "{{ m.functions or ' There are no functions.' if m.role == 'system' }}{% endfor %}<|turn|><think>"
)
OSLO_AND_LIMA = ", ".join(f'{{"name": "weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima"))


@pytest.mark.parametrize(
    ("source", "calls", "role", "mode"),
    [
        (GRANITE, f"<|tool_call|>[{OSLO_AND_LIMA}]", "tool", Thinking.OFF),
        (GRANITE_3_0, f"<|tool_call|>[{OSLO_AND_LIMA}]", "tool_response", Thinking.OFF),
        (
            OLMO_THINK,
            '<function_calls>weather(city="Oslo")\nweather(city="Lima")</function_calls>',
            "environment",
            Thinking.OPEN,
        ),
    ],
    ids=["granite", "granite 3.0", "olmo"],
)
def test_calls_that_a_template_drops_go_back_in_the_familys_own_form(models, tmp_path, source, calls, role, mode):
    processor = processor_with(models[1], source, tmp_path)
    made = [Call(city, "weather", json.dumps({"city": city})) for city in ("Oslo", "Lima")]
    turns = [*HELLO, Turn("assistant", calls=made), Turn("tool", "Rain."), Turn("tool", "Sun.")]
    prompt, _, reply_format = ChatFormat(processor).prepare(Conversation(turns=turns, functions=[WEATHER]), greedy(1))
    text = processor.tokenizer.decode(prompt, skip_special_tokens=False)
    assert f"<|turn|>assistant:{calls}<|turn|>{role}:Rain.<|turn|>{role}:Sun.<|turn|>" in text
    assert str(processor.tokenizer.encode(calls))[1:-1] in str(prompt)  # with the markers as tokens
    assert (text.count("weather"), "no functions" in text, reply_format.thinking_mode) == (3, False, mode)


def test_granite_3_3_has_a_switch_of_its_own_and_no_stop_matches_the_tag_before_its_answer(models, tmp_path):
    source = "{{ 'Use <think></think> and <response></response>.' if thinking }}" + GRANITE
    processor = processor_with(models[0], source, tmp_path)
    for effort in "none", "high":
        conversation = Conversation(turns=HELLO, reasoning_effort=effort)
        prompt, (spec,), _ = ChatFormat(processor).prepare(conversation, greedy(1))
        assert processor.tokenizer.decode(prompt).startswith("Use") == (effort == "high")
    stops = StopStrings(["s"], {}, spec.thinking)
    matches = [stops.add(letter, None, may_stop=True) for letter in "<think>s</think> <response>as"]
    assert (any(matches[:-1]), matches[-1]) == (False, "s")


LOOSE = [
    {"type": "string", "pattern": "^[^\\0]+$"},
    {"type": "string", "pattern": "^(?!x)[a-z]$"},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "string", "format": "path"},
    {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
    {"oneOf": [{"type": "integer"}, {"type": "number"}]},
    {"type": "object", "propertyNames": {"maxLength": 2}},
]


@pytest.mark.parametrize("loose", LOOSE, ids=str)
def test_a_keyword_that_cannot_be_enforced_is_passed_over_unless_strict(plain, loose):
    processor = plain._runtime.input_processor
    schema = {"type": "object", "properties": {"pattern": {"type": "string", "pattern": "^a$"}, "b": loose}}

    def grammar(**fields):
        chat_format = ChatFormat(processor)
        chat_format._template._has_tools = True  # The tiny context has no room for the tools.
        specs = chat_format.prepare(Conversation(turns=HELLO, **fields), greedy(9)).specs
        return processor.requests_for(specs)[0].sampler.grammar

    assert grammar(functions=[Function("f", None, schema)], requires_call=True)
    relaxed = grammar(constraint=Constraint("json", schema, "response_format", is_strict=False))
    assert [relaxed.allows(processor.tokenizer.encode(f'{{"pattern": "{text}"')) for text in "ab"] == [True, False]
    with pytest.raises(OptionError, match="the tool 'f' cannot be enforced"):
        grammar(functions=[Function("e"), Function("f", None, schema, is_strict=True)], requires_call=True)


def test_spaces_and_bos_with_a_sentencepiece_vocabulary(tmp_path):
    tokenizer = word_tokenizer(["the quick brown fox jumps over the lazy dog"] * 9, 320)
    tokenizer.bos_token, tokenizer.add_bos_token = "<|bot|>", True
    tokenizer.save_pretrained(write_checkpoint(tmp_path, vocab_size=320))
    llm, word = load(tmp_path, draft="none"), tokenizer.convert_tokens_to_ids("▁the")
    params = SamplingParams(max_tokens=2, logit_bias={word: 100})
    assert llm.chat([{"role": "user", "content": "a"}], params)[0].text == "the the"
    assert llm.generate("Hi 😀\n", params)[0].text == " the the"
    for prompt in "the", "<|bot|>the":
        assert llm.generate(prompt, params)[0].prompt_token_ids.count(tokenizer.bos_token_id) == 1
