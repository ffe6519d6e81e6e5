"""One server with an embedder in a real process, a reranker and a chat model. The library is the oracle."""

import asyncio
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from paceline.config import EngineOptions
from paceline.encoders.__main__ import host, run_batches
from paceline.encoders.batcher import CPU_BUDGET, Batcher
from paceline.encoders.model import LibraryEncoder
from paceline.hosting.channel import AsyncChannel, Channel
from paceline.hosting.child import Progress
from paceline.hosting.messages import DraftListen, Load
from paceline.hosting.process import EngineProcess
from paceline.server.encoder_requests import EmbeddingRequest
from paceline.server.encoder_service import EncoderService
from paceline.server.errors import ApiError
from paceline.server.model_process import open_in_process
from paceline.server.options import ServerOptions
from paceline.server.pool import Pool
from paceline.server.service import Front, ModelEntry
from paceline.server.slot import Loaded, Slot
from tests.encoder_models import CLS, DIMENSIONS, MAX_LENGTH, SEP, write_embedder, write_reranker
from tests.engines import runtime_with
from tests.server.servers import HELLO, eventually, serving_slots, slot_on_thread

TEXTS = ["the river", "", "is high after rain", "日本語", "a", "http://a/b.png"]
LONG = "abcdefghij " * 3  # 32 tokens
QUEUE = 70  # places, of which the largest request takes 64


class HeldEncoder(LibraryEncoder):
    """A test decides when its passes may run."""

    def __init__(self, folder):
        self.may_run, self.is_running, self.passes = threading.Event(), threading.Event(), []
        self.may_run.set()
        super().__init__(str(folder), EngineOptions())

    def encode(self, inputs, max_length):
        self.is_running.set()
        assert self.may_run.wait(60)
        self.passes.append(inputs)
        return super().encode(inputs, max_length)

    @contextmanager
    def held(self):
        for one in self.may_run, self.is_running, self.passes:
            one.clear()
        try:
            yield
        finally:
            self.may_run.set()


@asynccontextmanager
async def open_on_thread(encoder, front, metrics, make_room):
    own, theirs = socket.socketpair()
    their_channel = Channel(theirs)
    thread = threading.Thread(
        target=run_batches, args=(Batcher(encoder, CPU_BUDGET, their_channel.send), their_channel)
    )
    thread.start()
    service = EncoderService(channel := await AsyncChannel.open(own), encoder.ready, front, metrics)
    with theirs:
        yield Loaded(service)
        service.client.close()
        channel.close()
        await asyncio.to_thread(thread.join)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return str(write_embedder(tmp_path_factory.mktemp("embedder")))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return str(write_reranker(tmp_path_factory.mktemp("reranker")))


@pytest.fixture(scope="module")
def library(embedder):
    return SentenceTransformer(embedder)


@pytest.fixture(scope="module")
def server(embedder, reranker, tiny):
    front, encoder, processes = Front(ServerOptions(max_num_queued_reqs=QUEUE)), HeldEncoder(reranker), []

    def start():
        options = EngineOptions(quantization="int8", max_model_len=4096, threads=1)  # as for the chat model
        processes.append(EngineProcess(Load(embedder, options, num_sharing=2)))
        return processes[-1]

    slots = [
        Slot(ModelEntry(("embedder",), embedder, {}), partial(open_in_process, start, front), front, Pool()),
        Slot(ModelEntry(("reranker",), reranker, {}), partial(open_on_thread, encoder, front), front, Pool()),
        slot_on_thread(runtime_with(tiny, draft="none"), front, "chat"),
    ]
    with serving_slots(front, slots) as running:
        running.reranker, running.processes = encoder, processes
        yield running


def embed(server, texts="a", **fields):
    return server.http.post("/v1/embeddings", json={"model": "embedder", "input": texts} | fields)


def vectors(response):
    assert response.status_code == 200, response.text
    assert [item["index"] for item in response.json()["data"]] == list(range(len(response.json()["data"])))
    return [item["embedding"] for item in response.json()["data"]]


def rerank(server, documents=TEXTS, path="/v1/rerank", **fields):
    return server.http.post(path, json={"model": "reranker", "query": "sea", "documents": documents} | fields)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=False)
    assert np.shape(actual) == np.shape(expected)


def metric(server, line):
    return next(float(one.split()[-1]) for one in server.http.get("/metrics").text.splitlines() if line in one)


def num_open(server):
    return metric(server, 'num_requests_running{model_name="reranker"}')


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["the sdk's base64", "float"])
def test_the_openai_sdk_gets_the_librarys_vectors(server, library, fields):
    answer = server.openai.embeddings.create(model="embedder", input=TEXTS, user="someone", **fields)
    assert_close([item.embedding for item in answer.data], library.encode(TEXTS))
    num_tokens = sum(map(len, library.tokenizer(TEXTS)["input_ids"]))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (num_tokens, num_tokens)
    assert (answer.object, answer.model, answer.data[0].object) == ("list", "embedder", "embedding")
    card = server.http.get("/v1/models/embedder").json()
    assert (card["loaded"], card["max_model_len"]) == (True, MAX_LENGTH)


def test_concurrent_clients_get_their_own_vectors_beside_the_largest_request(server, library):
    requests = [[letter * length] for length, letter in enumerate("abcdef", 1)] + [["ab", "c", "def", "g"] * 512]
    with ThreadPoolExecutor(len(requests)) as clients:
        answers = list(clients.map(partial(embed, server), requests))
    for texts, answer in zip(requests, answers, strict=True):
        assert_close(vectors(answer), np.resize(library.encode(texts[:4]), (len(texts), DIMENSIONS)))


def test_dimensions_gives_a_shorter_unit_vector(server, library):
    expected = library.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    answer = server.openai.embeddings.create(model="embedder", input=TEXTS, dimensions=5)
    assert_close([item.embedding for item in answer.data], expected)


def test_the_models_own_token_ids_mean_their_text(server, library):
    ids = library.tokenizer(TEXTS)["input_ids"]
    assert_close(vectors(embed(server, ids)), library.encode(TEXTS))
    assert_close(vectors(embed(server, ids[0])), library.encode(TEXTS[:1]))


@pytest.mark.parametrize("ids", [[9, 10], [[CLS, 9, SEP], [CLS, 9]], [[9, SEP]], [[]], [CLS, 99, SEP], [CLS, -1, SEP]])
def test_another_tokenizers_ids_are_refused_with_langchains_setting(server, ids):
    answer = embed(server, ids)
    assert answer.status_code == 400
    assert "check_embedding_ctx_length=False" in answer.json()["error"]["message"]


def test_a_model_with_no_special_tokens_takes_no_ids(server):
    with pytest.raises(ApiError, match="cannot be told from another tokenizer's"):
        EmbeddingRequest(input=[9, 10]).checked_inputs(server.reranker.ready._replace(first_ids=[], last_ids=[]))


@pytest.mark.parametrize(
    ("send", "inputs", "param", "words"),
    [
        (embed, ["a" * 22, "a" * 23], "input[1]", "input[1] has 25 tokens, and the model's limit is 24"),
        (embed, [[CLS, *[9] * 23, SEP]], "input[0]", "input[0] has 25 tokens, and the model's limit is 24"),
        (embed, ["a", "b", LONG * 10**4], "input[2]", "330,000 characters, and the model's limit is 24 tokens"),
        (rerank, ["a" * 18, "a" * 19], "documents[1]", "and the query have 25 tokens, and the model's limit is 24"),
        (partial(rerank, query=LONG * 100), ["a"], "query", "query has 3,300 characters"),
    ],
)
def test_a_text_that_is_too_long_gets_a_400_with_its_index_and_the_limit(server, send, inputs, param, words):
    answer = send(server, inputs)
    error = answer.json()["error"]
    assert (answer.status_code, error["code"], error["param"]) == (400, "context_length_exceeded", param)
    assert words in error["message"]


@pytest.mark.parametrize(("given", "length"), [(-1, MAX_LENGTH), (7, 7)])
def test_truncate_prompt_tokens_cuts_as_the_library_does(server, embedder, reranker, library, given, length):
    texts, cutting = [LONG, "ab", LONG * 100], SentenceTransformer(embedder)
    cutting.max_seq_length = length
    for inputs in texts, library.tokenizer(texts)["input_ids"]:
        answer = embed(server, inputs, truncate_prompt_tokens=given)
        assert_close(vectors(answer), cutting.encode(texts))
        assert answer.json()["usage"]["prompt_tokens"] == 2 * length + 4
    results = rerank(server, texts, truncate_prompt_tokens=given).json()["results"]
    expected = CrossEncoder(reranker, max_length=length).predict([("sea", text) for text in texts])
    assert_close([one["relevance_score"] for one in sorted(results, key=lambda one: one["index"])], expected)


def test_rerank_gives_the_librarys_ranking_in_vllms_shape(server, reranker):
    library = CrossEncoder(reranker)
    expected = [
        {"index": index, "document": {"text": TEXTS[index]}, "relevance_score": pytest.approx(score, abs=1e-5)}
        for index, score in ((one["corpus_id"], one["score"]) for one in library.rank("sea", TEXTS))
    ]
    num_tokens = sum(map(len, library.tokenizer(["sea"] * len(TEXTS), TEXTS)["input_ids"]))
    for path, top_n, count in ("/v1/rerank", 2, 2), ("/rerank", 0, len(TEXTS)), ("/v2/rerank", 99, len(TEXTS)):
        answer = rerank(server, path=path, top_n=top_n).json()
        usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
        assert answer == {"id": answer["id"], "model": "reranker", "usage": usage, "results": expected[:count]}
    assert [one["document"] for one in rerank(server, "one text").json()["results"]] == [{"text": "one text"}]


@pytest.mark.parametrize(
    ("send", "field", "value"),
    [
        *((embed, "input", value) for value in ([], ["a"] * 2049, None, ["a", 1], {"text": "a"})),
        *((embed, "dimensions", value) for value in (0, DIMENSIONS + 1)),
        *((embed, "truncate_prompt_tokens", value) for value in (-2, 0, 2, MAX_LENGTH + 1)),
        (embed, "encoding_format", "int8"),
        (embed, "normalize", False),
        (embed, "add_special_tokens", False),
        (rerank, "documents", []),
        (rerank, "top_n", -1),
        (rerank, "truncate_prompt_tokens", 4),
        (rerank, "use_activation", False),
    ],
)
def test_a_bad_field_is_named(server, send, field, value):
    answer = send(server, **{field: value})
    assert answer.status_code == 400
    assert answer.json()["error"]["param"].startswith(field)


@pytest.mark.parametrize(
    ("model", "path", "own_path"),
    [
        ("embedder", "/v1/chat/completions", "/v1/embeddings"),
        ("embedder", "/v1/rerank", "/v1/embeddings"),
        ("reranker", "/v1/embeddings", "/v1/rerank"),
        ("chat", "/v1/embeddings", "/v1/chat/completions"),
    ],
)
def test_a_route_of_another_kind_gets_a_400_that_names_the_models_own(server, model, path, own_path):
    answer = server.http.post(path, json={"model": model, "input": "a", "messages": HELLO})
    assert answer.status_code == 400
    assert own_path in answer.json()["error"]["message"]


def test_waiting_clients_share_a_pass_a_full_queue_gives_429_and_one_that_leaves_is_dropped(server):
    rerank(server)
    send = partial(server.send_raw, path="/v1/rerank")
    with ThreadPoolExecutor(3) as clients, server.reranker.held():
        first = clients.submit(rerank, server, "a")
        assert server.reranker.is_running.wait(60)
        with send({"model": "reranker", "query": "gone", "documents": ["x"] * 2048}):
            later = [clients.submit(rerank, server, text) for text in "bc"]
            eventually(lambda: num_open(server) == 4)
            refused = rerank(server, ["x"] * (3 * 32 + 1))
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        eventually(lambda: num_open(server) == 3)
    assert [one.result().status_code for one in (first, *later)] == [200] * 3
    assert list(map(sorted, server.reranker.passes)) == [[("sea", "a")], [("sea", "b"), ("sea", "c")]]
    assert metric(server, 'finished_reason="abort",model_name="reranker"') == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [({}, "needs pip install 'paceline[embed]'"), ({"draft_listen": DraftListen("ipc://a")}, "cannot draft")],
)
def test_what_keeps_an_encoder_from_starting_is_told_in_one_line(monkeypatch, changes, words):
    monkeypatch.setattr("paceline.encoders.__main__.find_spec", lambda name: None)
    monkeypatch.setattr("paceline.encoders.__main__.configure_logging", lambda *_, **__: None)
    own, theirs = socket.socketpair()
    with own, theirs:
        Channel(own).send(Load("a/b", EngineOptions(), **changes))
        host(Channel(theirs), Progress())
        assert words in str(Channel(own).receive())


def test_the_process_sleeps_when_idle_and_its_death_fails_only_its_own_requests(server):
    """This comes last, since it ends the shared embedder."""
    vectors(embed(server))
    process = psutil.Process(server.processes[-1].pid)
    eventually(lambda: process.status() == psutil.STATUS_SLEEPING)
    os.kill(process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as client:
        waiting = client.submit(embed, server)
        eventually(lambda: metric(server, 'num_requests_running{model_name="embedder"}') == 1)
        process.kill()
    assert waiting.result().status_code == 503
    eventually(lambda: not server.http.get("/v1/models/embedder").json()["loaded"])
    assert rerank(server).status_code == 200
