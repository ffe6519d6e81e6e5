"""In every path, ~ is the home folder."""

import shutil

import pytest

from paceline.config import EngineOptions
from paceline.fleet.file import read_fleet


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Nothing may appear in the working folder."""
    for name in "home", "work":
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list((tmp_path / "work").iterdir())


def test_in_flags(cli, tiny, home):
    shutil.copytree(tiny, home / "model")
    (home / "in").write_text('{"prompt": "a"}')
    (home / "template").write_text("{{ messages[0].content }}")
    assert cli("draft-keys", "~/keys").status == 0
    paths = {"input": "in", "output": "out", "chat-template": "template", "draft-key": "keys/target.key"}
    paths |= {"prefix-cache-dir": "cache", "kv-offload": "keys", "tokenizer": "model", "draft": "model"}
    done = cli("generate", "~/model", "--max-tokens=1", *(f"--{flag}=~/{name}" for flag, name in paths.items()))
    assert done.status == 0, done.err
    assert (home / "out").is_file()
    assert (home / "cache" / "paceline-kv").is_dir()


def test_in_a_config_file(cli, home):
    (home / "config").write_text("model: /no/model\nport: 0\nprefix-cache-dir: ~/cache\ndraft-listen: ipc://~/socket")
    assert "/no/model" in cli("serve", "--config=~/config").err
    assert (home / "cache" / "paceline-kv").is_dir()
    (home / "config").write_text("model: /no/model\nport: 0\nprefix-cache-dir: $HOME/cache")
    assert "line 3 of" in cli("serve", "--config=~/config").err


def test_in_a_fleet_file_and_in_python(home):
    (home / "fleet").write_text("version: 1\nmodels: {a: {options: {prefix_cache_dir: ~/cache, revision: 0123456}}}")
    options = read_fleet(home / "fleet")[0].options
    assert (options.prefix_cache_dir, options.revision) == (f"{home}/cache", "0123456")
    assert EngineOptions(draft="ipc://~/socket").draft_addresses == [f"ipc://{home}/socket"]
