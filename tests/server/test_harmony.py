"""gpt-oss's format, on a tiny model that has its tokens."""

import json
import re
from contextlib import contextmanager, nullcontext

import anthropic
import jsonschema
import pytest
from transformers import PreTrainedTokenizerFast

from paceline import OptionError, SamplingParams
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Conversation, Function, Turn
from paceline.sampling.constraints import Constraint, compile_rules
from tests.checkpoints import byte_tokenizer, write_checkpoint
from tests.engines import greedy, load, runtime_with
from tests.server.servers import HELLO, NAME, events, serving

MARKERS = [f"<|{word}|>" for word in ("start", "end", "channel", "message", "constrain", "return", "call")]
START, END, CHANNEL, MESSAGE, CONSTRAIN, RETURN, CALL = range(258, 265)
NEXT = "<|end|><|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"<|channel|>{name}<|message|>" for name in ("analysis", "commentary", "final"))
# It has the habits of gpt-oss's: any effort, `thinking`, one call, one message before that, and quoted results.
TEMPLATE = (
    "{{ reasoning_effort }}{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}{% for m in messages %}"
    "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}{% if m.content or m.thinking %}"
    f"<|start|>assistant{ANALYSIS}"
    "{{ m.content or m.thinking }}<|end|>{% endif %}{% set c = m.tool_calls[0].function %}"
    "<|start|>assistant to={{ c.name }}<|message|>{{ c.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}{% set message = m %}"
    '{{ "<|start|>tool<|channel|>commentary<|message|>" + message.content|tojson }}<|end|>'
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
FUNCTION = {"name": "f", "parameters": FLAG}
TOOLS = [{"type": "function", "function": FUNCTION}]
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}}
BEFORE_CALL = f"{ANALYSIS}I need it.{NEXT}{COMMENTARY}One moment.{NEXT}"
TO_F = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
A_CALL = BEFORE_CALL + TO_F + '{"on": true}<|call|>'
AN_ANSWER = f"{ANALYSIS}It is on.{NEXT}{FINAL}Done. Bye<|return|>"
FIRST_PROMPT = "<|start|>user<|message|>Hello<|end|><|start|>assistant"
SECOND_PROMPT = (
    f'low[f]{FIRST_PROMPT}{BEFORE_CALL} to=f<|message|>{{"on": true}}<|call|>'
    f'<|start|>tool{COMMENTARY}"a"\nb<|end|><|start|>assistant'
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its config has neither of the tokens that end a reply."""
    folder = write_checkpoint(tmp_path_factory.mktemp("harmony"), vocab_size=265, max_position_embeddings=1024)
    renamed = byte_tokenizer().backend_tokenizer.to_str().replace("<|end|>", "<|endoftext|>")
    (folder / "tokenizer.json").write_text(renamed)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serving(runtime_with(model, draft=str(model), draft_tokens=4)) as running:
        running.anthropic = anthropic.Anthropic(base_url=running.url, api_key="none", max_retries=0)
        yield running


@contextmanager
def saying(processor, text):
    """Makes the model write the text, whose last marker must end the reply. Yields a list that gets each prompt."""
    body, ending = re.fullmatch(r"(.*)(<\|\w+\|>)", text, re.DOTALL).groups()
    grammar = compile_rules(processor.byte_vocabulary, lambda rules: rules.markup(body), "test")
    create, prompts = processor.create_specs, []
    bias = {processor.tokenizer.encode(ending)[0]: 100}

    def create_specs(batch, params, own_grammar=None, **more):
        prompts.append(processor.tokenizer.decode(batch[0], skip_special_tokens=False))
        specs = create(batch, SamplingParams(**vars(params) | {"logit_bias": bias}), **more)
        return [spec._replace(grammar=grammar.lark) for spec in specs]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "create_specs", create_specs)
        yield prompts


def chat_turn(server, history, stream):
    fields = {"model": NAME, "messages": history, "reasoning_effort": "minimal", "extra_body": {"tools": TOOLS}}
    if stream:
        with server.openai.chat.completions.stream(**fields) as chunks:
            (choice,) = chunks.until_done().current_completion_snapshot.choices
    else:
        (choice,) = server.openai.chat.completions.create(**fields).choices
    message, calls = choice.message, choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    history += [message.model_dump(), *({"role": "tool", "tool_call_id": c.id, "content": '"a"\nb'} for c in calls)]
    return [message.reasoning, message.content, *(json.loads(call.function.arguments) for call in calls)]


def responses_turn(server, history, stream):
    fields = {
        "model": NAME,
        "input": history,
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", **FUNCTION}],
    }
    answer = server.openai.responses.create(**fields, stream=stream)
    thought, message, *calls = items = (list(answer)[-1].response if stream else answer).output
    history += [item.model_dump(exclude_none=True) for item in items]
    history += [{"type": "function_call_output", "call_id": call.call_id, "output": '"a"\nb'} for call in calls]
    return [thought.content[0].text, message.content[0].text, *(json.loads(call.arguments) for call in calls)]


def messages_turn(server, history, stream):
    fields = {"model": NAME, "messages": history, "max_tokens": 200, "tools": [{"name": "f", "input_schema": FLAG}]}
    fields["extra_body"] = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}
    if stream:
        with server.anthropic.messages.stream(**fields) as chunks:
            answer = chunks.get_final_message()
    else:
        answer = server.anthropic.messages.create(**fields)
    thought, text, *calls = answer.content
    assert answer.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": '"a"\nb'} for call in calls]
    history += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    return [thought.thinking, text.text, *(call.input for call in calls)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("take_turn", [chat_turn, responses_turn, messages_turn])
def test_a_tool_loop_gives_the_thinking_and_the_preamble_back(server, take_turn, stream):
    history, processor = list(HELLO), server.runtime.input_processor
    with saying(processor, A_CALL):
        assert take_turn(server, history, stream) == ["I need it.", "One moment.", {"on": True}]
    with saying(processor, AN_ANSWER) as prompts:
        assert take_turn(server, history, stream) == ["It is on.", "Done. Bye"]
    assert prompts == [SECOND_PROMPT]


@pytest.mark.parametrize(
    ("stop", "reasoning", "content"),
    [(".", "It is on.", "Done"), (["<", "a", "final"], "It is on.", "Done. Bye"), ("<|end|>", "It is on.", "")],
)
def test_stops_apply_to_the_answer_and_not_to_headers(server, stop, reasoning, content):
    with saying(server.runtime.input_processor, AN_ANSWER):
        deltas = [chunk["choices"][0]["delta"] for chunk in events(server.chat(stop=stop, stream=True))]
    assert ["".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")] == [reasoning, content]


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("fields", [SCHEMA, {"tools": TOOLS, "tool_choice": "required"}], ids=["schema", "call"])
def test_a_model_that_would_think_for_ever_answers_after_its_budget(server, fields, budget):
    letter = server.runtime.input_processor.tokenizer.encode("a")[0]
    fields = fields | {"logit_bias": {CHANNEL: 100, letter: 50, CALL: 100}, "return_token_ids": True}
    drafted, plain = (server.chat(**fields, thinking_token_budget=budget, speculative=one) for one in (True, False))
    (choice,) = drafted.json()["choices"]
    assert choice["token_ids"] == plain.json()["choices"][0]["token_ids"]
    message = choice["message"]
    assert message.get("reasoning", "") == "a" * budget
    jsonschema.validate(json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"]), FLAG)


def test_a_spent_budget_ends_the_thinking_and_allows_no_more(server):
    processor = server.runtime.input_processor
    encode = processor.tokenizer.encode
    specs = ChatFormat(processor).prepare(Conversation(turns=[Turn("user", "a")]), greedy(99, thinking_token_budget=2))
    budget = processor.requests_for(specs.specs)[0].sampler._budget

    def allows(text):
        tokens = encode(ANALYSIS + text)
        return all(budget.allows(tokens[:end]) for end in range(1, len(tokens) + 1))

    assert [allows(f"{thought}{NEXT}{FINAL}analysis") for thought in ("x", "xy", "xyz")] == [True, True, False]
    assert (allows(f"xy{NEXT}{TO_F}"), allows(f"xy{NEXT}{ANALYSIS}")) == (True, False)


@pytest.mark.parametrize(
    ("fields", "effort", "thinks"),
    [
        ({}, "", True),
        ({"reasoning_effort": "xhigh"}, "high", True),
        ({"reasoning_effort": "none"}, "low", False),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "", False),
    ],
)
def test_an_effort_is_one_of_three_and_none_skips_the_thinking(server, fields, effort, thinks):
    tokenizer = server.runtime.input_processor.tokenizer
    bias = {tokenizer.encode("a")[0]: 100}
    answer = server.chat(**fields, **SCHEMA, logit_bias=bias, max_tokens=20, return_token_ids=True).json()
    assert tokenizer.decode(answer["prompt_token_ids"], skip_special_tokens=False) == effort + FIRST_PROMPT
    assert ("reasoning" in answer["choices"][0]["message"]) == thinks


def test_what_each_grammar_allows(server):
    processor, strict = server.runtime.input_processor, [Function("f", None, FLAG, is_strict=True)]
    thought, on = f"{ANALYSIS}a < b{NEXT}", '{"on": true}'
    replies = {
        "call": TO_F + '{"on":true}<|call|>',
        "thought and call": f"{thought} to=functions.f<|channel|>commentary json<|message|>{on}<|call|>",
        "two calls": f"{TO_F}{on}{NEXT}{TO_F}{on}<|call|>",
        "preamble and call": A_CALL,
        "unfitting call": BEFORE_CALL + TO_F + '{"on": 1}<|call|>',
        "call in the analysis": '<|channel|>analysis to=functions.f<|message|>{"on": 1}<|call|>',
        "text": AN_ANSWER,
        "json": f"{thought}<|channel|>final <|constrain|>json<|message|>{on}<|return|>",
        "json with no header": f"{on}<|return|>",
        "only a thought": f"{ANALYSIS}a<|return|>",
    }
    calls, constraint = {"call", "thought and call", "two calls"}, Constraint("json", FLAG, "test")
    for fields, expected in (
        ({"functions": strict}, calls | {"preamble and call", "text", "json"}),
        ({"functions": strict, "requires_call": True}, calls),
        ({"functions": strict, "requires_call": True, "required_name": "f"}, calls - {"two calls"}),
        ({"functions": strict, "constraint": constraint}, calls | {"json"}),
        ({"constraint": constraint}, {"json"}),
    ):
        specs = ChatFormat(processor).prepare(Conversation(turns=[Turn("user", "a")], **fields), greedy(9)).specs
        grammar = processor.requests_for(specs)[0].sampler.grammar
        assert {name for name, text in replies.items() if grammar.allows(processor.tokenizer.encode(text))} == expected


def test_what_a_client_wrote_stays_text_and_its_last_message_is_continued(server):
    def markers_with(text):
        call = {"id": "1", "function": {"name": "f", "arguments": json.dumps({"on": text})}}
        messages = [{"role": "user", "content": text}, {"role": "assistant", "content": text, "reasoning": text}]
        messages[1]["tool_calls"] = [call]
        messages += [{"role": "tool", "tool_call_id": "1", "content": text}, {"role": "assistant", "content": text}]
        fields = {"continue_final_message": True, "return_token_ids": True, "logit_bias": {CHANNEL: 100}}
        answer = server.chat(messages, tools=TOOLS, max_tokens=2, **fields).json()
        assert answer["choices"][0]["message"]["content"] == "<|channel|>" * 2
        return [token for token in answer["prompt_token_ids"] if token >= START]

    assert markers_with(AN_ANSWER) == markers_with("text")


def test_a_python_program_gets_the_headers_and_may_give_them_back(model):
    llm = load(model, draft="none")
    processor = llm._runtime.input_processor
    with saying(processor, AN_ANSWER) as prompts:
        (first,) = llm.chat(HELLO, greedy(99))
        llm.chat([*HELLO, {"role": "assistant", "content": first.text}, *HELLO], greedy(1))
        called = {"role": "assistant", "content": A_CALL.removesuffix("<|call|>")}
        history = [*HELLO, called, {"role": "tool", "content": '"a"\nb'}]
        llm.chat(history, greedy(1), tools=TOOLS, chat_template_kwargs={"reasoning_effort": "low"})
    assert first.text + "<|return|>" == AN_ANSWER
    assert prompts[1:] == [f"{FIRST_PROMPT}{FINAL}Done. Bye<|end|>{FIRST_PROMPT}", SECOND_PROMPT]

    (result,) = llm.chat(HELLO, greedy(99, json_schema=FLAG))
    assert result.prompt == FIRST_PROMPT + FINAL
    jsonschema.validate(json.loads(result.text), FLAG)


def test_the_terminal_shows_no_headers(model, cli, monkeypatch):
    llm = load(model, draft="none")
    monkeypatch.setattr("paceline.llm.LLM", lambda *_, **__: nullcontext(llm))
    shown = "<think>\nIt is on.\n</think>\n\nDone. Bye\n"
    with saying(llm._runtime.input_processor, AN_ANSWER) as prompts:
        assert cli("generate", model, "Hello").out == shown
        assert cli("chat", model, stdin=b"Hello\nHello\n").out == 2 * shown
    assert prompts[-1] == f"{FIRST_PROMPT}{FINAL}Done. Bye<|end|>{FIRST_PROMPT}"


@pytest.mark.parametrize("parsers", [("hermes", "auto"), ("auto", "none")])
def test_half_of_harmony_is_refused(server, parsers):
    with pytest.raises(OptionError, match="are one format"):
        ChatFormat(server.runtime.input_processor, *parsers)
