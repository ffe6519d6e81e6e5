"""Measures another server through the OpenAI API."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import httpx

from paceline.bench.prompts import Prompt
from paceline.bench.report import without_password
from paceline.bench.timing import Arrival, Decoded
from paceline.errors import OptionError, PacelineError, first_line
from paceline.sampling.params import SamplingParams
from paceline.utils.api_keys import check_key
from paceline.utils.checks import refuse

_KEY_VARIABLE = "PACELINE_PEER_API_KEY"


@dataclass(frozen=True)
class Exchange:
    """The timing and token counts of one streamed request."""

    sent_time: float
    arrival: Arrival
    prompt_tokens: int
    answer_tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.arrival.first_time - self.sent_time


class Peer:
    """An OpenAI-compatible server. Tokens are counted from its usage reports, since a chunk may hold several."""

    def __init__(self, name: str, url: str, client: httpx.Client, model: str | None = None) -> None:
        self.name = name
        self._url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._client = client
        with self._explaining_errors():
            card = _raise_for_status(client.get(f"{self._url}/models", timeout=10)).json()["data"][0]
            self._model = model or card["id"]
        # These servers can report how many tokens their first chunk holds. For the others, assume one.
        self._has_continuous_usage = card.get("owned_by") in ("paceline", "vllm")

    def decode(self, prompts: Sequence[Prompt], params: SamplingParams) -> Decoded:
        """Sends the prompts concurrently, and measures their decode phase."""
        with ThreadPoolExecutor(len(prompts)) as pool:
            if len(prompts) > 1:
                # Fill the prefix cache first, so that no request prefills while the others decode.
                prefill_params = replace(params, min_tokens=0, max_tokens=1)
                list(pool.map(lambda prompt: self.exchange(prompt, prefill_params), prompts))
            return Decoded.from_arrivals(list(pool.map(lambda prompt: self.exchange(prompt, params).arrival, prompts)))

    def prefill(self, token_ids: Sequence[int]) -> float:
        """Returns the seconds that the server takes to answer with one token."""
        body = {"model": self._model, "prompt": token_ids, "max_tokens": 1, "temperature": 0}
        started = time.perf_counter()
        with self._explaining_errors():
            _raise_for_status(self._client.post(f"{self._url}/completions", json=body))
        return time.perf_counter() - started

    def exchange(self, prompt: Prompt, params: SamplingParams) -> Exchange:
        return self._stream("chat/completions", {"messages": prompt.messages}, params)

    def continue_text(self, token_ids: Sequence[int], params: SamplingParams) -> Arrival:
        return self._stream("completions", {"prompt": token_ids}, params).arrival

    def _stream(self, route: str, body: dict[str, Any], params: SamplingParams) -> Exchange:
        body |= {"model": self._model, "max_tokens": params.max_tokens}
        body |= {"temperature": params.temperature, "seed": params.seed}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._has_continuous_usage:
            body["stream_options"]["continuous_usage_stats"] = True
        if params.min_tokens:
            # llama.cpp knows only ignore_eos, and vLLM bans the EOS token only under min_tokens.
            body |= {"ignore_eos": True, "min_tokens": params.min_tokens}
        times: list[float] = []
        usage = None
        num_first_tokens = 1
        sent_time = time.perf_counter()
        with self._explaining_errors(), self._client.stream("POST", f"{self._url}/{route}", json=body) as response:
            for chunk in _sse_chunks(response):
                usage = chunk.get("usage") or usage
                if any(_has_tokens(choice) for choice in chunk.get("choices") or ()):
                    times.append(time.perf_counter())
                    if usage and len(times) == 1 and self._has_continuous_usage:
                        num_first_tokens = usage["completion_tokens"]
            if usage is None or not times:
                raise ValueError("its stream had no text or no usage")
            arrival = Arrival(times[0], times[-1], usage["completion_tokens"] - num_first_tokens)
            return Exchange(sent_time, arrival, usage["prompt_tokens"], usage["completion_tokens"])

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise PacelineError(
                f"the server at {without_password(self._url)} failed ({first_line(error)}); check that it runs and "
                f"speaks the OpenAI API, and set {_KEY_VARIABLE} if it needs a key"
            ) from error


@contextmanager
def connect_peers(
    specifications: Sequence[str], model: str | None = None, taken: Sequence[str] = ("paceline", "plain")
) -> Iterator[list[Peer]]:
    """Connects to each server, given as URL or NAME=URL. `taken` has the names of the in-process contenders."""
    key = os.environ.get(_KEY_VARIABLE, "").strip()
    headers = {"Authorization": f"Bearer {check_key(_KEY_VARIABLE, key)}"} if key else {}
    with httpx.Client(headers=headers, timeout=600, limits=httpx.Limits(max_connections=None)) as client:
        peers: dict[str, Peer] = {}
        for text in specifications:
            if text.startswith(("http://", "https://")):
                name = without_password(text)
                url = text
            else:
                name, _, url = text.partition("=")
            if not url.startswith(("http://", "https://")):
                refuse("a server", without_password(text), "an http:// or https:// URL, or NAME=URL")
            if name in (*peers, *taken):
                raise OptionError(f"the server's name {name!r} is taken; give another as NAME=URL")
            peers[name] = Peer(name, url, client, model)
        yield list(peers.values())


def _raise_for_status(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        raise ValueError(f"status {response.status_code}: {response.read()[:200].decode(errors='replace')}")
    return response


def _sse_chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    for line in _raise_for_status(response).iter_lines():
        if line.startswith("data:") and line[5:].strip() != "[DONE]":
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise ValueError(str(chunk["error"])[:200])
            yield chunk


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A chunk that only announces the role has no token. One that finishes the answer stands for at least one."""
    delta = choice.get("delta") or {"content": choice.get("text")}
    return bool(choice.get("finish_reason") or any(value for key, value in delta.items() if key != "role"))
