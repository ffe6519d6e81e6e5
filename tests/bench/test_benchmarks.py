"""The benchmarks count and report correctly. No speed is asserted."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.bench.prompts import choose_prompts
from paceline.bench.timing import Arrival, Decoded
from tests.checkpoints import edited_copy


class FakePeer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, json.dumps({"data": [{"id": "theirs"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        deltas = [{"role": "assistant"}, {"content": "a"}, {"content": "several tokens"}]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": body["max_tokens"]}})
        self.reply(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def peer():
    with ThreadingHTTPServer(("127.0.0.1", 0), FakePeer) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def dataset(tmp_path):
    rows = [("[b]qa", "q1"), ("[b]qa", "q2"), ("[b]qa", "q3"), ("math", "m1")]
    (tmp_path / "set").write_text(
        "".join(json.dumps({"category": c, "turns": [text, "later"]}) + "\n" for c, text in rows)
    )
    return tmp_path / "set"


def test_prompts_are_taken_from_the_categories_in_turn(dataset):
    assert [prompt.text for prompt in choose_prompts(dataset, None, 1)] == ["q1", "m1"]
    assert [prompt.text for prompt in choose_prompts(dataset, 4, 3)] == ["q1", "m1", "q2", "q3", "q1", "m1"]


def test_the_rate_spans_from_the_earliest_first_token_to_the_last():
    assert Decoded.from_arrivals([Arrival(10, 12, 20), Arrival(11, 14, 40)]).rate == 15


@pytest.mark.parametrize("concurrency", [1, 2])
def test_decode_counts_a_peers_tokens_from_its_usage(cli, tiny, dataset, peer, tmp_path, concurrency):
    flags = "--dataset", dataset, "--max-tokens", 30, "--repeats", 2, "--concurrency", concurrency
    done = cli("bench", "decode", tiny, *flags, "--peer", f"other={peer.url}", "--output", tmp_path / "out")
    results = json.loads((tmp_path / "out").read_text())["results"]
    for name in "plain", "other":
        assert [turn["decoded"][name]["tokens"] for turn in results["turns"]] == [29 * concurrency] * (4 // concurrency)
    assert list(results["ratios"]) == ["paceline / plain", "paceline / other", "plain / other"]
    assert results["same_tokens"]
    assert ("[b]qa" if concurrency == 1 else "mixed") in done.out
    assert {"model": "theirs", "max_tokens": 30, "temperature": 0, "ignore_eos": True}.items() <= peer.bodies[
        -1
    ].items()


def test_decode_has_built_in_prompts(cli, tiny, tmp_path):
    model = edited_copy(tiny, tmp_path / "model", max_position_embeddings=1024)
    document = json.loads(cli("bench", "decode", model, "--max-tokens", 4, "--repeats", 1, "--json").out)
    assert (document["version"], len(document["results"]["categories"])) == (1, 5)


def test_a_bad_peer_or_data_set_is_refused_before_the_model_loads(cli, peer, dataset):
    assert "status 404" in cli("bench", "decode", "/no/model", "--peer", f"{peer.url}/wrong").err
    assert "NAME=URL" in cli("bench", "decode", "/no/model", "--peer", "localhost").err
    dataset.write_text('{"turns": ["a"]}\n\n{"turns": []}\n')
    assert "line 3 of" in cli("bench", "decode", "/no/model", "--dataset", dataset).err


def test_a_peers_password_is_in_no_result_or_error(cli, tiny, peer, tmp_path):
    url, files = peer.url.replace("://", "://user:se@cret@"), [tmp_path / "json", tmp_path / "html"]
    flags = "--prompt-tokens", 20, "--output", files[0], "--report", files[1]
    done, failed = (cli("bench", "prefill", tiny, "--peer", one, *flags) for one in (url, f"{url}/wrong"))
    for text in done.out, failed.err, *(file.read_text() for file in files):
        assert peer.url in text
        assert "cret@" not in text


def test_more_requests_than_run_at_once_are_refused(cli, tiny):
    assert "only 2 requests run" in cli("bench", "decode", tiny, "--concurrency", 3, "--max-num-seqs", 2).err


def test_prefill_sends_a_new_prompt_each_time(cli, tiny, peer):
    done = cli("bench", "prefill", tiny, "--prompt-tokens", 40, "--peer", f"{peer.url}/v1", "--json")
    prompts = {tuple(body["prompt"]) for body in peer.bodies[1:]}
    assert [len(prompt) for prompt in prompts] == [40] * 3
    assert len(json.loads(done.out)["results"]["tokens_per_second"]["paceline"]) == 3


@pytest.mark.parametrize("load", [("--concurrency", 3), ("--request-rate", 500)])
def test_serve_gives_each_server_the_same_requests(cli, peer, dataset, load):
    flags = "--dataset", dataset, "--num-prompts", 2, "--repeats", 2, "--max-tokens", 30, "--prefix-words", 20
    done = cli("bench", "serve", f"a={peer.url}", f"b={peer.url}", *flags, *load, "--json")
    results = json.loads(done.out)["results"]
    assert [server["output_tokens"] for server in results["servers"].values()] == [120, 120]
    assert list(results["ratios"]) == ["a / b"]
    sent = [body["messages"][0]["content"].split("\n\n") for body in peer.bodies[2:]]
    assert sorted(question for _, question in sent) == sorted(["q1", "m1", "q2", "q3"] * 2)
    assert len({prefix for prefix, _ in sent}) == 2


def test_rows_reports_ratios_to_one_row(cli, tiny):
    results = json.loads(cli("bench", "rows", tiny, "--context", 20, "--repeats", 1, "--json").out)["results"]
    assert results["5"]["over_one_row"]["median"] == pytest.approx(results["5"]["seconds"] / results["1"]["seconds"])
    assert "--context must be at most 240" in cli("bench", "rows", tiny).err


def test_perplexity_matches_transformers(cli, tiny, tmp_path):
    text = "".join(f"{number} " for number in range(200))[:400]
    (tmp_path / "text").write_text(text)
    done = cli("bench", "perplexity", tiny, tmp_path / "text", "--window-tokens", 200, "--json")
    windows = torch.tensor(AutoTokenizer.from_pretrained(tiny).encode(text)).view(2, 200)
    expected = math.exp(AutoModelForCausalLM.from_pretrained(tiny)(windows, labels=windows).loss.item())
    assert json.loads(done.out)["results"]["perplexity"] == pytest.approx(expected, rel=1e-4)
