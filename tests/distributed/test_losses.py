"""A lost rank ends the others with a clear error."""

import importlib
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest
import torch.distributed as dist

from paceline import ModelError
from paceline.distributed import heartbeat
from tests.engines import endless, load
from tests.spec_decode.remote.fleet import free_port


def workers(parent=None):
    return [one for one in psutil.Process(parent).children(recursive=True) if "paceline.worker" in one.cmdline()]


@contextmanager
def server(model, port, **variables):
    command = [sys.executable, "-m", "paceline", "serve", model, "--port", str(port), "--tensor-parallel-size", "2"]
    with subprocess.Popen(command, env=os.environ | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def answer_of(process, port):
    while "Serving at" not in (line := process.stderr.readline()):
        assert line, "the server has ended"
    body = {"prompt": "abc", "max_tokens": 9, "temperature": 0, "ignore_eos": True}
    reply = httpx.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=60, trust_env=False)
    return reply.json()["choices"][0]["text"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_rank_is_lost_in_the_middle_of_an_answer(tiny, monkeypatch, signal_number):
    before = workers()
    with load(tiny, tensor_parallel_size=2, draft="none") as llm:
        (worker,) = set(workers()) - set(before)
        monkeypatch.setattr(heartbeat, "TIMEOUT_SECONDS", 3.0)
        pieces = llm.stream("abc", endless(200))
        next(pieces)
        worker.send_signal(signal_number)
        with pytest.raises(ModelError, match="rank 1 of the model was lost"):
            list(pieces)
        with pytest.raises(ModelError, match="rank 1 of the model was lost"):
            llm.generate("abc")
    assert not worker.is_running()


def test_another_ranks_own_error_is_reported(tiny, monkeypatch):
    importlib.import_module("paceline.backends.cuda.backend")
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # which only a new process heeds
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ModelError, match="rank 1: torch finds no CUDA device"):
        load(tiny, tensor_parallel_size=2, device="cuda")


def test_an_idle_server_ends_with_its_rank(tiny, plain):
    with server(tiny, port := free_port()) as process:
        assert answer_of(process, port) == plain.generate("abc", endless(9))[0].text
        workers(process.pid)[0].kill()
        assert process.stderr.readlines()[-1].startswith("error: rank 1 of the model was lost")
        assert process.wait() == 1


@pytest.mark.parametrize(
    ("signal_number", "status", "message"),
    [(signal.SIGTERM, 0, ""), (signal.SIGKILL, 1, "error: rank 0 of the model")],
    ids=["stopped", "killed"],
)
def test_ranks_that_were_started_as_torchrun_does_end_with_the_driver(tiny, plain, signal_number, status, message):
    """The store is the test's, since torchrun's own would listen beyond loopback."""
    with ExitStack() as stack:
        listener, port = socket.create_server(("127.0.0.1", 0)), free_port()
        address = listener.getsockname()
        stack.callback(dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach()).num_keys)
        shared = {"MASTER_ADDR": address[0], "MASTER_PORT": str(address[1]), "WORLD_SIZE": "2"}
        shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "GLOO_SOCKET_IFNAME": "lo"}
        driver, worker = (stack.enter_context(server(tiny, port, RANK=rank, **shared)) for rank in "01")
        assert answer_of(driver, port) == plain.generate("abc", endless(9))[0].text
        driver.send_signal(signal_number)
        assert worker.stderr.read().partition(" was lost")[0] == message
        assert worker.wait() == status
