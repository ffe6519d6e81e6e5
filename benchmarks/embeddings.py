"""Compares 32 clients' single texts through `paceline serve` with sentence-transformers on batches of the same texts.

Each client sends its next text when it has its last vector. The server, the clients and the library share the cores,
and nothing else may run.

    python -m benchmarks.embeddings
"""

import argparse
import base64
import json
import random
import selectors
import socket
import statistics
import time
from contextlib import ExitStack

import numpy as np
from sentence_transformers import SentenceTransformer

from benchmarks.http_overhead import running_server

# Each is one token, so texts with as many words need no padding, which is the library's best case.
_WORDS = "the a of and to in is was for on with as by at from river house market small green old light water city"
_LENGTHS = {"6 words": (6, 6), "20 words": (20, 20), "120 words": (120, 120), "6 to 60 words": (6, 60)}


def _embed_all(port: int, texts: list[str], num_clients: int) -> list[bytes]:
    """Returns the raw responses. Parsing them is left for later."""
    responses, waiting = [b""] * len(texts), iter(enumerate(texts))
    with ExitStack() as stack, selectors.DefaultSelector() as selector:

        def send_next(connection: socket.socket) -> None:
            if job := next(waiting, None):
                data = json.dumps({"input": job[1], "encoding_format": "base64"}).encode()  # as the openai SDK does
                head = b"POST /v1/embeddings HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(data)
                connection.sendall(head + data)
                selector.register(connection, selectors.EVENT_READ, (connection, job[0]))

        for _ in range(num_clients):
            send_next(stack.enter_context(socket.create_connection(("127.0.0.1", port))))
        while selector.get_map():
            for key, _ in selector.select():
                connection, index = key.data
                responses[index] += (part := connection.recv(2**16))
                if not part or not responses[index].startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(responses[index].decode())
                if responses[index].endswith(b"]}"):
                    selector.unregister(connection)
                    send_next(connection)
    return responses


def _vector(response: bytes) -> np.ndarray:
    body = json.loads(response.partition(b"\r\n\r\n")[2])
    return np.frombuffer(base64.b64decode(body["data"][0]["embedding"]), "<f4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--clients", type=int, default=32, help="and the size of the library's batch")
    parser.add_argument("--tokens", type=int, default=12_000, help="of all the texts of one repeat, roughly")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    rng, size = random.Random(0), arguments.clients
    with running_server(arguments.model, {}) as (port, _):
        library = SentenceTransformer(arguments.model)
        print(f"{'texts':14} texts/s: library   HTTP  ratio")
        for name, (least, most) in _LENGTHS.items():
            num_texts = size * max(2, arguments.tokens // (size * (2 + (least + most) // 2)))
            rates = []
            for _ in range(1 + arguments.repeats):  # The first is a warm-up.
                texts = [" ".join(rng.choices(_WORDS.split(), k=rng.randint(least, most))) for _ in range(num_texts)]
                started = time.perf_counter()
                batches = [library.encode(texts[at : at + size], batch_size=size) for at in range(0, num_texts, size)]
                between = time.perf_counter()
                responses = _embed_all(port, texts, size)
                rates.append((num_texts / (between - started), num_texts / (time.perf_counter() - between)))
                np.testing.assert_allclose(list(map(_vector, responses)), np.concatenate(batches), atol=1e-4)
            ratios = [ours / theirs for theirs, ours in rates[1:]]
            theirs, ours = np.median(rates[1:], axis=0)
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name:23} {theirs:7,.0f} {ours:6,.0f} {statistics.median(ratios):6.2f} {spread}")


if __name__ == "__main__":
    main()
