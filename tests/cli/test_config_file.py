import pytest
import typer

from paceline.cli.config_file import with_config_file
from paceline.cli.main import app

SETTINGS = """
model: a/b
port: &number 81
api_key: [one, two]
served-model-name: [small]
max-model-len: 4k
enable-prefix-caching: false
quiet: false
host:
hf-overrides: {rope_theta: *number, revision: 5}
speculative-config: {method: ngram}
gpu-memory-utilization: 0.9
trust-remote-code: true
"""


def parsed(tmp_path, *flags, encoding="utf-8"):
    (tmp_path / "file").write_text(SETTINGS, encoding, newline="\r\n")
    serve = typer.main.get_group(app).commands["serve"]
    arguments, ignored = with_config_file(serve, ["--config", str(tmp_path / "file"), *flags])
    return serve.make_context("serve", arguments).params, ignored


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_vllms_gives_the_flags(tmp_path, encoding):
    given, ignored = parsed(tmp_path, encoding=encoding)
    expected = {"model": ["a/b"], "port": 81, "api_key": ["one", "two"], "max_model_len": 4000, "draft": ["lookup"]}
    expected |= {
        "enable_prefix_caching": False,
        "host": "127.0.0.1",
        "hf_overrides": '{"rope_theta": 81, "revision": 5}',
    }
    assert {name: given[name] for name in expected} == expected
    assert ignored == ["--gpu-memory-utilization", "--trust-remote-code"]


def test_the_command_line_replaces_a_key_even_if_that_is_a_list(tmp_path):
    given, _ = parsed(tmp_path, "c/d", "--api-key=three", "--enable-prefix-caching", "--draft", "none")
    assert [given[name] for name in ("model", "api_key", "enable_prefix_caching", "draft", "port")] == [
        ["c/d"],
        ["three"],
        True,
        ["none"],
        81,
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max-model-length: 5", "unknown key 'max-model-length'; did you mean 'max-model-len'?"),
        ("port: eighty", "'--port'"),
        ("port: [80]", "port must be a number or a text, not ['80']"),
        ("quiet: 3", "quiet must be true or false"),
        ("quantization: int7", "quantization must be one of"),
        ("port: 1\nport: 2", "line 2 of"),
        ("api-key:\n\t- a", "it has a tab"),
        ("- port", "is not a config file"),
    ],
)
def test_a_mistake_gets_one_message_with_the_file_and_the_key(cli, tmp_path, text, words):
    (tmp_path / "mine.yaml").write_text(text)
    (error,) = cli("serve", "/no/model", "--config", tmp_path / "mine.yaml").err.splitlines()
    assert words in error
    assert "mine.yaml" in error
