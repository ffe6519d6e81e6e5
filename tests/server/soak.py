"""Mixed traffic over every API, a tenth aborted and a tenth malformed.

Each request goes to a random one of the server's models.

For a long run: python -m tests.server.soak URL REQUESTS [CLIENTS]
"""

import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from tests.server.servers import events, eventually, is_idle, read_metrics

WORDS = ["river", "seven", "write", "a", "list", "of", "the", "why", "code", "🎉"]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
LAST_EVENTS = {
    "/v1/responses": ("event: response.completed", "event: response.incomplete"),
    "/v1/messages": "event: message_stop",
}
MALFORMED = [{"temperature": -1}, {"top_p": "high"}, {"stream": []}]
MALFORMED_CHOICES = [{"n": "two"}, {"stop_token_ids": [10**9]}, {"response_format": {}}]


@dataclass
class Outcome:
    counts: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)
    resident_megabytes: list = field(default_factory=list)  # after each tenth of the requests


def soak(url, requests, clients):
    outcome = Outcome()
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http, ThreadPoolExecutor(clients) as pool:
        names = [card["id"] for card in http.get("/v1/models").json()["data"]]
        models = random.Random(0).choices(names, k=requests)
        for number, sent in enumerate([pool.submit(send, http, *one) for one in enumerate(models)], 1):
            try:
                outcome.counts[sent.result()] += 1
            except Exception as error:
                outcome.problems.append(f"request {number}, to {models[number - 1]}: {error!r}")
            if number % (requests // 10) == 0:
                outcome.resident_megabytes.append(
                    round(read_metrics(http).get("process_resident_memory_bytes", 0) / 1e6)
                )
        eventually(lambda: is_idle(http))
    return outcome


def send(http, number, model):
    dice = random.Random(number)
    text = " ".join(dice.choices(WORDS, k=dice.randint(1, 25)))
    chat = {"messages": [{"role": "user", "content": text}]}
    path = dice.choice(["/v1/completions", "/v1/chat/completions", *LAST_EVENTS])
    body = {"/v1/completions": {"prompt": text}, "/v1/responses": {"input": text}}.get(path, chat)
    length_field = "max_output_tokens" if "input" in body else "max_tokens"
    body |= {length_field: dice.randint(1, 24), "temperature": dice.choice([0, 1]), "stream": dice.random() < 0.5}
    body["model"] = model
    if number % 10 == 3:
        assert (
            http.post(
                path, json=body | dice.choice(MALFORMED + MALFORMED_CHOICES * (path not in LAST_EVENTS))
            ).status_code
            == 400
        )
        return "refused"
    if number % 10 == 7:
        with (
            suppress(httpx.TimeoutException),
            http.stream(
                "POST", path, json=body | {length_field: 500, "ignore_eos": True}, timeout=dice.uniform(0.01, 0.3)
            ) as response,
        ):
            next(response.iter_bytes())
        return "aborted"
    if path in LAST_EVENTS:
        response = http.post(path, json=body).raise_for_status()
        if body["stream"]:
            assert response.text.split("\n\n")[-2].startswith(LAST_EVENTS[path])
        else:
            assert response.json()["usage"]["output_tokens"] > 0
        return "answered"
    structured = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 30}
    scored = {"echo": True, "logprobs": 2} if "prompt" in body else {"logprobs": True, "top_logprobs": 2}
    predicted = {"prediction": {"type": "content", "content": text}}
    body |= dice.choice([{}, {"n": 2}, {"stop": "e"}, {"speculative": False}, structured, scored, predicted])
    response = http.post(path, json=body).raise_for_status()
    choices = [one for chunk in (events(response) if body["stream"] else [response.json()]) for one in chunk["choices"]]
    assert sorted(one["index"] for one in choices if one["finish_reason"]) == list(range(body.get("n", 1)))
    if "response_format" in body and choices[-1]["finish_reason"] == "stop":
        parts = [one.get("text") or one.get("delta", one.get("message", {})).get("content", "") for one in choices]
        assert list(json.loads("".join(parts))) == ["ok"]
    return "answered"


if __name__ == "__main__":
    result = soak(sys.argv[1], int(sys.argv[2]), clients=int([*sys.argv, 16][3]))
    print(result)
    sys.exit(bool(result.problems))
