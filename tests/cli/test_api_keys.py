"""However a key is given, the server has it as it was typed or does not start, and no message shows it."""

import traceback
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from paceline.errors import PacelineError
from paceline.fleet import build_app


@pytest.fixture
def serve(cli, tmp_path, monkeypatch):
    """Runs `serve` up to the point where it has its options, which `started` then holds."""
    started = []

    def stop(names, process, options, listener):
        started.append(SimpleNamespace(**vars(options), model_names=names))
        raise PacelineError("started")

    def run(config=None, *flags, environment=None):
        if environment is not None:
            monkeypatch.setenv("PACELINE_API_KEY", environment)
        if config is not None:
            (tmp_path / "config").write_text(config)
            flags = "--config", tmp_path / "config", *flags
        done = cli("serve", "/no/model", *flags)
        done.started = started.pop() if started else None
        return done

    monkeypatch.delenv("PACELINE_API_KEY", raising=False)
    monkeypatch.setattr("paceline.cli.serve.bind", lambda *_: nullcontext())
    monkeypatch.setattr("paceline.cli.serve.EngineProcess", lambda load: None)
    monkeypatch.setattr("paceline.server.modes.serve_one", stop)
    return run


def assert_refused(done, words):
    assert (done.started, done.status > 0) == (None, True)
    assert words in done.err
    assert "Xy9" not in done.err + done.out


@pytest.mark.parametrize(
    "text", ["01234567", "0x1F", "1_000", "3.10", "1e10", "12:30:45", "2026-13-45", "no", "=", "+1", "a#b", "pa$$word"]
)
def test_a_value_is_read_as_it_was_typed(serve, text):
    started = serve(f"api_key: {text}\nserved-model-name:\n- {text}\n- '#b'").started
    assert (started.api_keys, started.model_names) == ((text,), (text, "#b"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        *(
            (f"api-key: {value}", "api-key is empty")
            for value in ["#Xy9", "", "~", "null", "[]", "&Xy9", "{Xy9}", "\n- one\n- #Xy9", "\n  Xy9: a", "[[Xy9]]"]
        ),
        *((f"api-key: {value}", "api-key must be") for value in ["''", "Xy9 b", "Xy9é", "|\n  Xy9\n"]),
        *((f"api-key: {value}", "variable") for value in ["${Xy9}", "$KEY", "sk-${Xy9:-a}", "'{{Xy9}}'", "$(Xy9)"]),
        *(
            (f"api-key: {value}", "is not valid")
            for value in ["*Xy9", "!Xy9", "!!Xy9 a", "!!binary Xy9", "!Xy9!a b", "@Xy9", "|Xy9", "'Xy9", "Xy9\x01"]
        ),
        *(
            (config, "`api-key: KEY`")
            for config in [
                "api-key:Xy9",
                "{api-key:Xy9}",
                "served-model-name: a\n  api-key:Xy9",
                "hf-overrides:\n  a: 1\n  api-key: Xy9",
                "served-model-name:\n  api_key: Xy9",
            ]
        ),
        ("api-keys: Xy9", "did you mean 'api-key'"),
    ],
)
def test_a_config_file_whose_key_cannot_be_read(serve, config, words):
    assert_refused(serve(config), words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--api-key="], "--api-key must be"),
        (["--api-key", "${Xy9}"], "variable"),
        (["--api-key", "--quiet"], "another flag"),
        (["--api-key Xy9"], "--api-key must be followed"),
        (["--api-key", "one", "Xy9"], "once for each"),
        (["--config", ""], "cannot read"),
        (["--config", "a", "--config=b"], "more than once"),
    ],
)
def test_flags_whose_key_cannot_be_read(serve, flags, words):
    assert_refused(serve(None, *flags), words)


@pytest.mark.parametrize("value", ["", " \n", "${Xy9}", "Bearer Xy9", "Xy9 # the old key", "Xy9é"])
def test_an_environment_whose_key_cannot_be_read(serve, cli, tmp_path, value):
    assert_refused(serve(environment=value), "PACELINE_API_KEY")
    (path := tmp_path / "fleet.yaml").write_text("version: 1\nmodels: {/no/model: }")
    assert "PACELINE_API_KEY" in cli("fleet", path).err
    with pytest.raises(PacelineError, match="PACELINE_API_KEY"):
        build_app({"file": str(path)})


def test_a_flag_comes_before_the_file_and_the_file_before_the_environment(serve):
    assert serve().started.api_keys == ()
    assert serve(environment="one two\r\n").started.api_keys == ("one", "two")
    assert serve("api-key: file", environment="").started.api_keys == ("file",)
    assert serve("api-key: {Xy9}", "--api-key", "-flag").started.api_keys == ("-flag",)


@pytest.mark.parametrize("text", ["api-key: Xy9", "api-key: *Xy9", "models:\n  a:\n  api-key: Xy9"])
def test_a_key_in_a_fleet_file_is_refused_and_in_no_traceback(tmp_path, text):
    (path := tmp_path / "fleet.yaml").write_text(f"version: 1\n{text}")
    with pytest.raises(PacelineError) as refusal:
        build_app({"file": str(path)})
    assert "Xy9" not in "".join(traceback.format_exception(refusal.value))


def test_a_peers_key_is_not_shown(cli, monkeypatch):
    monkeypatch.setenv("PACELINE_PEER_API_KEY", "Xy9\nb")
    assert "PACELINE_PEER_API_KEY must be" in cli("bench", "serve", "http://127.0.0.1:1/v1").err
