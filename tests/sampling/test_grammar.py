import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from paceline import OptionError, SamplingParams
from tests.checkpoints import EOS
from tests.engines import DEAD, MALFORMED, ScriptedDrafter, assert_idle, complete, greedy, outcome, runtime_with

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 5, "maximum": 900}, "s": {"type": "string", "maxLength": 4}},
    "required": ["n", "s"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "moods",
    [
        ["perfect"],
        ["wrong"],
        pytest.param(
            ["bushy", "perfect", "wrong", "dead", "malformed"], marks=pytest.mark.drafter_fails(f"{DEAD}|{MALFORMED}")
        ),
    ],
)
def test_any_drafter_gives_the_same_valid_json(tiny, plain, moods):
    params = [SamplingParams(json_schema=SCHEMA, seed=seed, temperature=1) for seed in range(8)]
    expected = plain.generate(["abc"] * 8, params)
    truths = {index: result.prompt_token_ids + result.token_ids for index, result in enumerate(expected)}
    runtime = runtime_with(tiny, ScriptedDrafter(truths, moods), draft_tokens=8)
    results = complete(runtime, ["abc"] * 8, params)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    for result in results:
        jsonschema.validate(json.loads(result.text), SCHEMA)
        assert moods != ["perfect"] or result.speculation.mean_acceptance_length > 4
    assert_idle(runtime)


def test_masks_do_not_depend_on_the_paths_that_were_tried(plain):
    input_processor, dice = plain._runtime.input_processor, random.Random(0)
    wanderer, steady = (input_processor.grammar(SamplingParams(json_schema=SCHEMA)) for _ in range(2))
    answer = input_processor.tokenizer.encode('{"n": 77, "s": "é"}')
    for position, token in enumerate([*answer, EOS]):
        for _ in range(5):
            wanderer.mask([*answer[position : position + dice.randrange(30)], dice.choice([EOS, *answer])])
        assert wanderer.mask([]) == steady.mask([])
        assert wanderer.allows([token])
        wanderer.commit(token)
        steady.commit(token)


def test_a_long_chain_of_references_does_not_overflow_the_stack(plain):
    chain = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(10_000)} | {"10000": {"const": 7}}
    assert plain.generate("abc", greedy(9, json_schema={"$defs": chain, "$ref": "#/$defs/0"}))[0].text == "7"


@pytest.mark.parametrize("text", ["<|end|> hi", "<|turn|>"])
def test_forced_text_that_spells_a_special_token_stays_text(plain, text):
    assert json.loads(plain.generate("abc", greedy(30, json_schema={"const": text}))[0].text) == text


def test_white_space_is_bounded(plain):
    input_processor = plain._runtime.input_processor
    grammar = input_processor.grammar(SamplingParams(json_schema={"type": "object"}))
    texts = '{\n    "a": 1\n}', "{\n\n", "{\n" + " " * 33
    assert [grammar.allows(input_processor.tokenizer.encode(text)) for text in texts] == [True, False, False]


def test_a_finished_grammar_ends_the_answer_before_min_tokens(plain):
    (result,) = plain.generate("abc", greedy(50, min_tokens=40, json_schema={"const": 7}))
    assert (result.text, result.finish_reason) == ("7", "stop")


@pytest.mark.parametrize(
    "schema", ["{}", {"const": object()}, {"enum": ["a" * 2**20]}, {"type": "nonsense"}], ids=range(4)
)
def test_bad_schemas_are_refused(plain, schema):
    with pytest.raises(OptionError, match="json_schema"):
        plain.generate("abc", SamplingParams(json_schema=schema))


def test_many_schemas_at_once_share_one_thread_and_equal_ones_one_compilation(tiny):
    vocabulary = runtime_with(tiny, draft="none").input_processor.byte_vocabulary
    with ThreadPoolExecutor(16) as pool:
        grammars = list(pool.map(lambda size: vocabulary.compile(f"start: /a{{{size}}}/", "grammar"), range(1, 17)))
    assert sum(thread.name.startswith("paceline-grammars") for thread in threading.enumerate()) == 1
    assert threading.stack_size() == 0
    assert vocabulary.compile("start: /a{1}/", "grammar")._initial_matcher is grammars[0]._initial_matcher
