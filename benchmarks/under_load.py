"""Measures how a running server treats a small request beside a large one, and what its APIs cost.

python -m benchmarks.under_load http://127.0.0.1:8000
"""

import argparse
import random
import re
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import httpx

_TOPICS = "rivers", "bread", "chess", "the moon", "bridges", "bees", "glass", "maps"


def _random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 10_000), k=length)


def _complete(http: httpx.Client, **body: Any) -> float:
    """Returns the seconds that a completion takes."""
    started = time.perf_counter()
    http.post("/v1/completions", json={"ignore_eos": True, "max_tokens": 1, **body}).raise_for_status()
    return time.perf_counter() - started


def _arrivals(http: httpx.Client, path: str, body: dict[str, Any], marker: str = "data: ") -> list[float]:
    with http.stream("POST", path, json={"stream": True, "temperature": 0, **body}) as response:
        return [time.perf_counter() for line in response.raise_for_status().iter_lines() if marker in line]


def _metric(http: httpx.Client, name: str) -> float:
    return float(re.findall(rf"^{name}\S* (\S+)$", http.get("/metrics").text, re.MULTILINE)[0])


def waits_behind(http: httpx.Client, name: str, **large: Any) -> None:
    """A 1-token request is sent again and again for as long as the large one runs."""
    with ThreadPoolExecutor() as pool:
        running, waits = pool.submit(_complete, http, **large), []
        time.sleep(0.2)
        while not running.done():
            waits.append(_complete(http, prompt=_random_prompt(8)))
            time.sleep(random.uniform(0.5, 1.5))
    print(f"Behind {name}: the longest of {len(waits)} waits is {max(waits):.2f} s of its {running.result():.1f} s")


def stream_beside(http: httpx.Client, name: str, **large: Any) -> None:
    body = {"prompt": _random_prompt(8), "max_tokens": 96, "ignore_eos": True, "speculative": False}
    with ThreadPoolExecutor() as pool:
        streaming = pool.submit(_arrivals, http, "/v1/completions", body | {"return_token_ids": True})
        _complete(http, **large)
    gaps = [later - earlier for earlier, later in pairwise(streaming.result())]
    print(f"A stream beside {name}: gaps of {statistics.mean(gaps):.3f} s, and at most {max(gaps):.3f} s")


def memory_growth(http: httpx.Client, name: str, **large: Any) -> None:
    sizes = [_metric(http, "process_resident_memory_bytes")]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(_complete, http, **large)
        while not running.done():
            sizes.append(_metric(http, "process_resident_memory_bytes"))
            time.sleep(0.1)
    running.result()
    print(f"Memory for {name}: {(max(sizes) - sizes[0]) / 1e6:.0f} MB more than before, KV included")


def api_speeds(http: httpx.Client) -> None:
    """Each API gets the same chats and gives the same text, so the time from its first text to its last is compared."""
    seconds = defaultdict(list)
    for topic in 3 * _TOPICS:
        chat = [{"role": "user", "content": f"Write a long essay on {topic}."}]
        calls = [
            ("/v1/chat/completions", {"messages": chat, "max_tokens": 64}, '"content"'),
            ("/v1/responses", {"input": chat, "max_output_tokens": 64}, '"delta"'),
            ("/v1/messages", {"messages": chat, "max_tokens": 64}, "text_delta"),
        ]
        for path, body, marker in random.sample(calls, len(calls)):
            times = _arrivals(http, path, body, marker)
            seconds[path].append(times[-1] - times[0])
    chat_seconds = seconds.pop("/v1/chat/completions")
    for path, own in seconds.items():
        ratios = [chat / one for chat, one in zip(chat_seconds, own, strict=True)]
        print(f"Decoding by {path} over chat: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    with httpx.Client(base_url=parser.parse_args().url, timeout=None, trust_env=False) as http:
        api_speeds(http)
        long_prompt = _random_prompt(7000)
        waits_behind(http, "a prompt of 7,000 tokens", prompt=long_prompt)
        waits_behind(http, "n=180", prompt=_random_prompt(20), n=180, max_tokens=32)
        memory_growth(http, "n=400 on that prompt", prompt=long_prompt, n=400)
        prediction = {"type": "content", "content": " ".join(random.choices(_TOPICS, k=4000))}
        memory_growth(http, "200 prompts with a prediction", prompt=["Hi"] * 200, prediction=prediction, max_tokens=3)
        stream_beside(http, "a prompt of 2,500 tokens", prompt=_random_prompt(2500))
        wide = {"prompt": _random_prompt(8), "n": 16, "max_tokens": 96}
        stream_beside(http, "n=16", **wide)
        stream_beside(http, "n=16 with 25,000 biases", **wide, logit_bias=dict.fromkeys(range(25_000), 0.1))


if __name__ == "__main__":
    main()
