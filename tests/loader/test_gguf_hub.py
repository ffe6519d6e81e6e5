"""`REPO:TYPE`, with the hub's own client against a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest

from paceline import ModelError
from paceline.loader.gguf.source import find_source
from tests.gguf_files import convert

COMMIT = "0" * 40


class Repository(BaseHTTPRequestHandler):
    """Answers for the one repository a/b, whose files are the server's `files`."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, files = 200, self.server.files
        if self.path.startswith("/api/models/a/b"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "a/b", "sha": COMMIT, "siblings": siblings, "gguf": {"architecture": self.server.family}}
            body = json.dumps(info).encode()
        elif self.path.startswith("/a/b/resolve/"):
            self.server.fetched.add(name := unquote(self.path.split("/", 5)[5]))
            body = files[name]
        else:
            status, body = 404, b""
        self.send_response(status)
        self.send_header("X-Error-Code", "" if body else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    convert(tiny, folder / "m-Q4_K_M.gguf")
    convert(tiny, folder / "m-Q8_0.gguf", split_max_tensors=12)
    others = "README.md", "m-UD-Q4_K_M.gguf", "m-IQ4_XS.gguf", "mmproj-F16.gguf", "m-Q6_K.gguf", "n-Q6_K.gguf"
    stored = {("Q8_0/" if "Q8_0" in path.name else "") + path.name: path.read_bytes() for path in folder.iterdir()}
    return stored | dict.fromkeys(others, b"unread")


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Repository) as server:
        server.files, server.fetched, server.family = files, set(), "llama"
        endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("file_type", "expected"),
    [
        ("Q4_K_M", {"m-Q4_K_M.gguf"}),
        ("q4_k_m", {"m-Q4_K_M.gguf"}),
        ("Q8_0", {"Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"}),
    ],
)
def test_only_the_named_model_is_fetched_and_it_then_opens_offline(hub, monkeypatch, file_type, expected):
    assert len(find_source(f"a/b:{file_type}", quiet=True).tensors) == 21
    assert hub.fetched == expected
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(find_source(f"a/b:{file_type}", quiet=True).tensors) == 21
    with pytest.raises(ModelError, match="the hub cannot be reached"):
        find_source("a/b:IQ4_XS")


@pytest.mark.parametrize(
    ("name", "family", "words"),
    [
        ("a/b:F16", "llama", "no GGUF file of the type F16; it has IQ4_XS, Q4_K_M, Q6_K, Q8_0"),
        ("a/b:Q6_K", "llama", "give one of m-Q6_K, n-Q6_K"),
        ("a/b:Q4_K_M", "rwkv7", "architecture 'rwkv7'"),
        ("a/c:Q4_K_M", "llama", "nor a model on the hub"),
    ],
)
def test_a_mistake_costs_no_download(hub, name, family, words):
    hub.family = family
    with pytest.raises(ModelError, match=words):
        find_source(name)
    assert not hub.fetched
