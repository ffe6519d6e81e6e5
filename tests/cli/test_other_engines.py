"""What a user of vLLM, llama.cpp or OpenAI's batches brings along."""

import json
import shlex
from unittest import mock

import pytest

from paceline import OptionError, SamplingParams
from paceline.cli.other_engines import translate_serve_arguments
from tests.checkpoints import write_checkpoint
from tests.engines import load

HELLO = [{"role": "user", "content": "Hello"}]
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": FLAG}}]
VLLM = """--model my_model --gpu-memory-utilization 0.9 --enable-auto-tool-choice --tool-call-parser qwen3_xml
--trust-remote-code --enforce-eager --seed=1 -tp 1 --dtype half --max_model_len 4k --api_key=a_b
--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'"""


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=1024)


def test_a_vllm_line_gets_as_far_as_the_model(cli):
    flags, ignored = translate_serve_arguments(shlex.split(VLLM))
    assert " ".join(flags) == (
        "my_model --tool-call-parser=qwen3_coder --tensor-parallel-size 1 --dtype=float16 --max-model-len=4000 "
        "--api-key=a_b --draft=lookup"
    )
    assert len(ignored) == 6
    notice, error = cli("serve", *shlex.split(VLLM.replace("my_model", "/no/model")), "--port=0").err.splitlines()
    assert "--enforce-eager, --seed, num_speculative_tokens in" in notice
    assert "Here, --gpu-memory-utilization is --kv-cache-memory-bytes" in notice
    assert "/no/model" in error


@pytest.mark.parametrize("config", ["3", '{"method": "medusa"}'])
def test_a_speculative_config_with_no_drafter_is_refused(config):
    with pytest.raises(OptionError, match="--speculative-config must be"):
        translate_serve_arguments(["model", "--speculative-config", config])


def test_help_has_groups_and_an_example(cli):
    text = cli("serve", "-h").out
    assert (
        text.index("For example") < text.index("Common options") < text.index("--api-key") < text.index("Long contexts")
    )


def test_the_quickstart_of_vllm(roomy):
    llm, params = load(roomy), SamplingParams(temperature=0.8, top_p=0.95, max_tokens=3)
    (output,) = llm.generate(["Hello, my name is"], params, use_tqdm=False)
    assert (output.prompt, output.outputs[0].text) == ("Hello, my name is", output.text)
    rendered = llm.get_tokenizer().apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert llm.chat(HELLO, params, use_tqdm=False)[0].prompt == rendered
    assert json.dumps(FLAG) in llm.chat(HELLO, params, tools=TOOLS)[0].prompt
    with mock.patch("paceline.llm.ChatFormat", side_effect=AssertionError("the template is probed again")):
        llm.chat(HELLO, params, tools=TOOLS)


def test_an_openai_batch_file_gets_that_formats_results_and_resumes(cli, roomy, tmp_path):
    bodies = {"/v1/chat/completions": {"messages": HELLO}, "/v1/completions": {"prompt": "a"}, "/v1/embeddings": {}}
    lines = [
        {"custom_id": url, "method": "POST", "url": url, "body": body | {"max_tokens": 3, "model": "gpt-4o"}}
        for url, body in bodies.items()
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    for is_resumed in False, True:
        done = cli("generate", roomy, "--input", tmp_path / "in", "--output", tmp_path / "out")
        assert (done.status, "2 of 3 prompts are already" in done.err) == (1, is_resumed)
    chat, completion, other = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("/v1/chat/completions", None, 200)
    assert chat["response"]["body"]["choices"][0]["message"]["role"] == "assistant"
    assert chat["response"]["body"]["model"] == str(roomy)
    assert completion["response"]["body"]["usage"]["prompt_tokens"] == 1
    assert (other["response"], other["error"]["message"][:11]) == (None, "url must be")


def test_a_batch_line_with_tools_or_a_format(cli, roomy, tmp_path):
    lines = [
        {"messages": HELLO, "tools": TOOLS, "tool_choice": TOOLS[0], "chat_template_kwargs": {"a": 1}},
        {
            "prompt": "Hello",
            "response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}},
            "max_tokens": 200.0,
        },
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    cli("generate", roomy, "--input", tmp_path / "in", "--output", tmp_path / "out")
    called, formatted = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert list(json.loads(called["message"]["tool_calls"][0]["function"]["arguments"])) == ["on"]
    assert list(json.loads(formatted["text"])) == ["on"]
    (tmp_path / "in").write_text(json.dumps(lines, indent=1))
    (error,) = cli("generate", roomy, "--input", tmp_path / "in").err.splitlines()
    assert "is a JSON array" in error


@pytest.mark.parametrize("key", ["-ab_cd", "--ab_cd", "a_b=c_d"])
def test_a_key_is_passed_on_as_it_is(key):
    assert translate_serve_arguments(["model", "--api_key", key]) == (["model", f"--api-key={key}"], [])


def test_allowed_origins_may_be_a_json_list_as_in_vllm():
    assert translate_serve_arguments(["--allowed-origins", '["a", "*"]'])[0] == [
        "--allowed-origins=a",
        "--allowed-origins=*",
    ]
    with pytest.raises(OptionError, match="a JSON list of origins"):
        translate_serve_arguments(["--allowed-origins", "[a]"])
