"""Addresses, keys and flags."""

import errno
import json
from contextlib import closing

import pytest
import zmq

from paceline import OptionError
from paceline.config import EngineOptions
from paceline.errors import FileError
from paceline.spec_decode.remote.client.drafter_client import DrafterClient
from paceline.spec_decode.remote.keys import read_keys
from paceline.spec_decode.remote.sockets import Listener

VERSION_1 = {
    "version": 1,
    "secret_key": "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6",  # the example keys of ZeroMQ's manual
    "peer_public_key": "Yne@$w-vo<fVvi]a<NY6T1ed:M$fCG*[IaLV{hID",
}


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:5", "tcp://localhost:5", "tcp://[::1]:5", "ipc:///run/a b"])
def test_addresses_on_this_host_need_no_key(address):
    assert EngineOptions(draft=(address, "lookup")).draft_addresses == [address]


@pytest.mark.parametrize("host", ["192.0.2.1", "drafter.example", "localhost.example", "[2001:db8::1]", "0.0.0.0"])
def test_other_hosts_need_a_key_or_an_explicit_choice(host):
    with pytest.raises(OptionError, match="draft-keys"):
        EngineOptions(draft=f"tcp://{host}:5")
    assert EngineOptions(draft=f"tcp://{host}:5", draft_insecure=True).draft_addresses
    assert EngineOptions(draft=f"tcp://{host}:5", draft_key="target.key").draft_addresses


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--draft", "http://127.0.0.1:5"], "tcp://HOST:PORT"),
        (["--draft", "tcp://127.0.0.1"], "tcp://HOST:PORT"),
        (["--draft", "tcp://127.0.0.1:0"], "tcp://HOST:PORT"),
        (["--draft", "tcp://127.0.0.1:70000"], "tcp://HOST:PORT"),
        (["--draft", "ipc://" + "a" * 200], "103 bytes"),
        (["--draft", "ipc://a", "--draft", "some/model"], "one model or with addresses"),
        (["--draft-listen", "tcp://*:5"], "--draft-insecure"),
        (["--draft-listen", ""], "tcp://HOST:PORT"),
        (["--draft-mode", "serial"], "--draft-mode must"),
        (["--draft-fanout", "65"], "--draft-fanout must"),
        (["--draft-fanout", "many"], "auto or"),
        (["--draft-context-ratio", "0"], "above 0"),
        (["--draft-context-ratio", "nan"], "above 0"),
        (["--draft", "ipc://a", "--draft-key", "missing.key"], "cannot read missing.key"),
    ],
)
def test_bad_flags_get_one_line_before_the_model_loads(cli, flags, words):
    ran = cli("serve", "no/such-model", "--port", 0, *flags)
    assert ran.status in (1, 2)
    assert words in ran.err
    assert ran.err.count("\n") == 1


def test_listening_harms_neither_a_file_nor_another_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("i")
    (folder / "notes").write_text("mine")
    with pytest.raises(OptionError, match="in the way"):
        Listener(f"ipc://{folder}/notes", None)
    assert (folder / "notes").read_text() == "mine"
    for address in f"ipc://{folder}/s", "tcp://localhost:0":
        with closing(Listener(address, None)) as first, pytest.raises(OptionError, match="cannot listen"):
            Listener(first.address, None)
    assert [path.name for path in folder.iterdir()] == ["notes"]


def test_keys_are_private_paired_and_never_overwritten(cli, tmp_path):
    assert cli("draft-keys", tmp_path / "keys").status == 0
    paths = sorted((tmp_path / "keys").iterdir())
    drafter, target = map(read_keys, paths)
    assert (drafter.peer, target.peer) == (target.public, drafter.public)
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o600}
    assert cli("draft-keys", tmp_path / "keys").status == 1
    assert read_keys(paths[0]) == drafter
    assert drafter.secret.decode() not in repr(drafter)


def test_a_key_file_of_version_1_opens(tmp_path):
    (tmp_path / "key").write_text(json.dumps(VERSION_1), encoding="utf-16")
    assert read_keys(tmp_path / "key").public == b"rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7"


@pytest.mark.parametrize(
    ("change", "words"),
    [({"version": 2}, "upgrade"), ({"version": None}, "not a key file")]
    + [({"secret_key": value}, "secret_key") for value in (None, 5, "short", "é" * 40, "#" * 40, '"' * 40)],
)
def test_a_bad_key_file_is_named(tmp_path, change, words):
    (tmp_path / "key").write_text(json.dumps(VERSION_1 | change))
    with pytest.raises(FileError, match=words):
        read_keys(tmp_path / "key")


def test_a_socket_that_cannot_be_opened_is_tried_again_later():
    def connect():
        raise zmq.ZMQError(errno.EMFILE)

    client = DrafterClient("tcp://127.0.0.1:1", connect, (None, None))
    client.poll()
    assert "Too many open files" in client.problem
    assert client.breaker.retry_at > 0
