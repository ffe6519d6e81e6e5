"""What vLLM, llama-server and Ollama have and Paceline lacks gets a message that says so."""

import hashlib
import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer

from paceline import LLM, ModelError, OptionError, SamplingParams
from paceline.cli.main import app
from paceline.cli.other_engines import VLLM_FLAGS
from paceline.loader.gguf.source import find_files
from paceline.loader.models_dir import list_models
from paceline.utils import foreign_names

ROOT = Path(__file__).parents[2]
COMMANDS = typer.main.get_group(app).commands
OUR_FLAGS = {flag for command in COMMANDS.values() for one in command.params for flag in one.opts + one.secondary_opts}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "serve -m a.gguf -c 4096 --parallel 4 --jinja -n 5 --mirostat-lr=1",
            "these options of llama-server. Here, -m is the first argument; -c is --max-model-len; --parallel is "
            "--max-num-seqs; --jinja is not needed; -n is a request's `max_tokens`; --mirostat-lr has no counterpart",
        ),
        ("serve -hf a/b --seed 1", "this option of llama-server. Here, -hf is the first argument"),
        ("serve m --no-mmap", "this option of llama-server. Here, --no-mmap is not needed"),
        (
            "serve m --pipeline_parallel_size 2",
            "this option of vLLM. Here, --pipeline-parallel-size has no counterpart",
        ),
        (
            "serve m --speculative-config.method ngram",
            "this option of vLLM. Here, --speculative-config.method is --draft",
        ),
        (
            "serve m --hf-token=secret",
            "this option of vLLM and llama-server. Here, --hf-token is the variable HF_TOKEN",
        ),
        ("serve m --keepalive 5m", "this option of Ollama. Here, --keepalive is --idle-unload-seconds"),
        ("generate m hi --temp 0", "this option of llama-server. Here, --temp is --temperature"),
        ("chat m --enforce-eager", "this option of vLLM. Here, --enforce-eager is not needed"),
        ("run llama3.2", "this command of Ollama. Here, run is `paceline chat MODEL`"),
        ("ps", "this command of Ollama. Here, ps is `loaded`"),
        ("run-batch -i a", "this command of vLLM. Here, run-batch is `paceline generate"),
    ],
)
def test_a_command_line_gets_one_message(cli, line, message):
    done = cli(*shlex.split(line))
    (error,) = done.err.splitlines()
    assert (done.status, error[: len(message) + 22]) == (2, f"error: Paceline lacks {message}")
    assert "secret" not in error


def test_a_typo_of_ours_and_a_value_that_looks_like_a_flag_are_not_theirs(cli):
    assert "--max-model-len" in cli("serve", "m", "--max-model-length", 5).err
    assert "Did you mean 'serve'" in cli("srve").err
    for words in ["--stop", "-c"], ["--", "-c"]:
        assert "/no/model" in cli("generate", "/no/model", *words, stdin=b"hi").err


def test_a_config_file_gets_one_message_for_all_its_keys(cli, tmp_path):
    (tmp_path / "f").write_text("cpu_offload_gb: 4\nport: 1\ndata-parallel-size: 2\nenforce-eager: true")
    (error,) = cli("serve", "m", "--config", tmp_path / "f").err.splitlines()
    assert re.search("/f: Paceline lacks these options of vLLM. Here, cpu-offload-gb .*; data-parallel-size is", error)


def test_python_keywords():
    with pytest.raises(OptionError, match=r"of vLLM\. Here, gpu_memory_utilization is kv_cache_memory_bytes") as caught:
        LLM("m", gpu_memory_utilization=0.9, trust_remote_code=True)
    assert (caught.value.field, "trust_remote_code is not needed" in str(caught.value)) == (
        "gpu_memory_utilization",
        True,
    )
    with pytest.raises(OptionError, match=r"of vLLM\. Here, best_of is `n`"):
        SamplingParams(best_of=2)
    with pytest.raises(OptionError, match=r"of vLLM\. Here, lora_request is SamplingParams\(lora=NAME\)"):
        LLM.generate(None, "hi", lora_request=1)
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=1)


def test_the_tables_agree_with_our_flags():
    text = Path(foreign_names.__file__).with_suffix(".toml").read_text()
    tables = [table for engines in tomllib.loads(text).values() for table in engines.values()]
    assert set(re.findall(r"--[a-z-]+", " ".join(key for table in tables for key in table))) - OUR_FLAGS == {
        *("--help", "--version")
    }
    for table in tables:
        names = " ".join(table.values()).split()
        assert len(names) == len(set(names))
        assert not [flag for name in names for flag in OUR_FLAGS if name[-1] == "*" and flag[2:].startswith(name[:-1])]
    assert all("vLLM" in foreign_names.counterparts("option", flag) for flag in VLLM_FLAGS)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama3.2:3b", "^'llama3.2:3b' is a name in Ollama's library, which Paceline lacks; give"),
        ("llama3.2", "nor a model on the hub.* If it is a name in Ollama's library"),
        ("someone/tuned:8b", "nor a model on the hub.* If it is a name in Ollama's library"),
        ("hf.co/c/d-GGUF:Q8_0", "Ollama's way .* give c/d-GGUF:Q8_0$"),
        ("c/d:Q8_0", "hf auth login`$"),
        ("model.gguf", "file on the hub$"),
    ],
)
def test_a_models_name(hub, name, words):
    with pytest.raises(ModelError, match=words):
        find_files(name)


@pytest.mark.parametrize(
    ("name", "text", "encoding", "words"),
    [
        ("Modelfile", "from ./a.gguf", "utf-8", "is a Modelfile of Ollama"),
        ("mario", "# Mine\nFROM llama3.2\nPARAMETER top_k 5", "utf-16", "is a Modelfile of Ollama"),
        ("letter", "From me\nFROM A TO B", "utf-8", "not a GGUF file"),
    ],
)
def test_a_modelfile(tmp_path, name, text, encoding, words):
    (tmp_path / name).write_text(text, encoding, newline="\r\n")
    with pytest.raises(ModelError, match=words):
        find_files(str(tmp_path / name))


def test_the_manuals_script_links_ollamas_store(tmp_path, monkeypatch):
    store = tmp_path / ".ollama/models"
    weights = b"GGUF"
    digest = hashlib.sha256(weights).hexdigest()
    (store / "blobs").mkdir(parents=True)
    (store / f"blobs/sha256-{digest}").write_bytes(weights)
    kinds = {"library/a/3b": ["model", "params"], "library/a/latest": ["model"], "me/b/1": ["license", "model"]}
    for name, layers in (kinds | {"library/cloud/1": [], "library/tuned/1": ["model", "adapter"]}).items():
        manifest = store / "manifests/registry.ollama.ai" / name
        manifest.parent.mkdir(parents=True, exist_ok=True)
        listed = [
            {
                "mediaType": f"application/vnd.ollama.image.{kind}",
                "digest": f"sha256:{digest if kind == 'model' else 0}",
            }
            for kind in layers
        ]
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed or None}))
    for read in find_files, list_models:
        with pytest.raises(ModelError, match="is Ollama's store"):
            read(store)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
    for _ in range(2):
        exec(script, {})
    links = {name: path.read_bytes() for name, path in list_models(tmp_path / "models")}
    assert links == dict.fromkeys(["a:3b", "a", "me-b:1"], weights)
