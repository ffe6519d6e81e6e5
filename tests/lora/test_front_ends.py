"""Adapters in the server, the command line, batches and the files of settings."""

import json

import pytest
import typer

from paceline.cli.config_file import with_config_file
from paceline.cli.main import app
from paceline.cli.other_engines import translate_serve_arguments
from paceline.config import EngineOptions
from paceline.errors import FileError
from paceline.fleet.file import read_fleet
from tests.adapters import write_adapter
from tests.engines import greedy, load, runtime_with
from tests.server.servers import HELLO, NAME, serving

FLAGS = "--draft", "none", "--threads", 1, "--temperature", 0, "--max-tokens", 8, "--quiet"


@pytest.fixture(scope="module")
def texts(tiny, adapters):
    found = {
        name: load(one, draft="none").chat(HELLO, greedy(8))[0].text for name, one in {NAME: tiny, **adapters}.items()
    }
    assert len(set(found.values())) == 3
    return found


def test_every_api_chooses_an_adapter_by_its_model(tiny, adapters, texts):
    with serving(runtime_with(tiny, draft="lookup", lora_modules=adapters)) as server:
        cards = [
            (card["id"], card.get("parent"), card["root"]) for card in server.http.get("/v1/models").json()["data"]
        ]
        assert cards == [(NAME, None, "/the/root"), *((name, NAME, str(path)) for name, path in adapters.items())]
        for name, text in texts.items():
            asked = {"model": name, "temperature": 0}
            chat = server.chat(max_tokens=8, **asked).json()
            message = server.http.post("/v1/messages", json=asked | {"messages": HELLO, "max_tokens": 8}).json()
            response = server.openai.responses.create(input=HELLO, max_output_tokens=8, **asked)
            tokens = server.http.post("/tokenize", json={"model": name, "messages": HELLO}).json()["tokens"]
            completion = server.complete(tokens, max_tokens=8, **asked).json()["choices"][0]["text"]
            assert chat["model"] == name
            assert {
                chat["choices"][0]["message"]["content"],
                message["content"][0]["text"],
                response.output_text,
                completion,
            } == {text}
        refused = server.chat(model="c")
        assert refused.status_code == 404
        assert f"'{NAME}', 'a', 'org/b', not 'c'" in refused.json()["error"]["message"]


def test_generate(cli, tiny, adapters, texts):
    modules = "--lora-modules", f"b={adapters['org/b']}"
    assert cli("generate", tiny, "Hello", *modules, "--lora", "b", *FLAGS).out.strip() == texts["org/b"].strip()
    assert "add --lora NAME" in cli("generate", tiny, "Hello", *modules).err
    assert "--lora must be one of b" in cli("chat", tiny, *modules, "--lora", "c").err
    assert "names both the model and an adapter" in cli("serve", tiny, *modules, "--served-model-name", "b").err


@pytest.mark.parametrize(
    "command", ["bench perplexity m text", "bench long m text", "bench remote m", "train-draft m --output o"]
)
def test_a_command_that_chooses_no_adapter_does_not_answer_for_the_base(cli, command):
    assert "cannot choose among --lora-modules" in cli(*command.split(), "--lora-modules", "a=b").err


def test_a_batch_resumes_only_with_the_same_adapters(cli, tiny, adapters, texts, tmp_path):
    def request(model):
        body = {"model": model, "messages": HELLO, "temperature": 0, "max_tokens": 8}
        return {"custom_id": model, "url": "/v1/chat/completions", "body": body}

    def run(model, *flags):
        return cli("generate", model, "--input", lines, "--output", output, *flags, *FLAGS)

    given = [{"prompt": "Hello"}, {"prompt": "Hello", "lora": "org/b"}, request("a"), request("mistyped")]
    lines, output, own = tmp_path / "in.jsonl", tmp_path / "out.jsonl", write_adapter(tmp_path / "a", tiny, 1)
    lines.write_text("\n".join(map(json.dumps, given)))
    modules = f"--lora-modules=a={own}", f"--lora-modules=org/b={adapters['org/b']}"
    run(tiny, *modules)
    first, second, third, fourth = map(json.loads, output.read_text().splitlines())
    assert (first["text"], second["text"]) == (texts[NAME], texts["org/b"])
    assert third["response"]["body"]["choices"][0]["message"]["content"] == texts["a"]
    assert "a, org/b, not 'mistyped'" in fourth["error"]["message"]
    assert "another" not in run(tiny, *modules).err
    write_adapter(own, tiny, 5)
    assert "is an answer with another --lora-modules" in run(tiny, *modules).err


def modules_of(arguments):
    command = typer.main.get_group(app).commands["serve"]
    flags, ignored = translate_serve_arguments(arguments)
    given = command.make_context("serve", with_config_file(command, flags)[0]).params
    return given["model"], EngineOptions(lora_modules=given["lora_modules"]).lora_modules, ignored


def test_the_spellings_of_vllm():
    entry = json.dumps({"name": "c=d", "path": "z", "base_model_name": "m"})
    arguments = [
        "--enable-lora",
        "--lora-modules",
        "a=x",
        "b=y",
        entry,
        "m",
        "--max-lora-rank",
        "64",
        "--lora_modules=e=w",
    ]
    assert modules_of(arguments) == (
        ["m"],
        {"a": "x", "b": "y", "c=d": "z", "e": "w"},
        ["--enable-lora", "--max-lora-rank"],
    )


@pytest.mark.parametrize("value", ["{a: x, 3.10: y}", "[a=x, 3.10=y]", "[{name: a, path: x}, {name: '3.10', path: y}]"])
def test_the_config_file_and_the_fleet_file(tmp_path, value):
    (path := tmp_path / "settings.yaml").write_text(f"model: m\nenable-lora: true\nlora-modules: {value}")
    assert modules_of(["--config", str(path)])[1] == {"a": "x", "3.10": "y"}
    path.write_text(f"version: 1\nmodels:\n  m: {{options: {{lora_modules: {value}}}}}")
    assert read_fleet(path)[0].names == ["m", "a", "3.10"]
    path.write_text(path.read_text() + "\n  a: {}")
    with pytest.raises(FileError, match="the name 'a' in lora_modules is taken"):
        read_fleet(path)
