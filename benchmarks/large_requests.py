"""Measures how the server's own work on a request grows with its items, its tools and a schema's properties.

python -m benchmarks.large_requests HuggingFaceTB/SmolLM2-135M-Instruct

That work is all but the model's passes: parsing the body, the chat template, tokenizing, compiling any grammar, its
first mask, and writing the response. Times are of the CPU, on all threads. Memory is the peak of Python's allocations,
so it leaves out what the tokenizer and llguidance hold. Only the model's tokenizer and template are used.
"""

import argparse
import gc
import json
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import count
from typing import Any, NamedTuple, get_args

from paceline.build import build
from paceline.chat.chat_format import ChatFormat
from paceline.config import EngineOptions
from paceline.engine.outputs import join_outputs
from paceline.sampling.params import SamplingParams
from paceline.server.chat import prepare_chat
from paceline.server.completions import prepare_completion
from paceline.server.generation import ServedModel
from paceline.server.messages import MessagesRequest, count_tokens, prepare_message
from paceline.server.options import ToolParserName
from paceline.server.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest, parse_body
from paceline.server.reply import Json, PreparedRequest
from paceline.server.response_store import ResponseStore
from paceline.server.responses import ResponsesRequest, prepare_response
from paceline.server.tokenizing import detokenize, tokenize

FACTOR = 10
MAX_RATIO = 12
_TEXT = "The river is high after three days of rain."
_PROPERTY_TYPES = {"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"type": "boolean"}}
_ROUTES: dict[str, tuple[Any, Any]] = {
    "/v1/completions": (CompletionRequest, prepare_completion),
    "/v1/chat/completions": (ChatRequest, prepare_chat),
    "/v1/responses": (ResponsesRequest, partial(prepare_response, store=ResponseStore(), owner=b"")),
    "/v1/messages": (MessagesRequest, prepare_message),
    "/v1/messages/count_tokens": (MessagesRequest, count_tokens),
    "/tokenize": (TokenizeRequest, tokenize),
    "/detokenize": (DetokenizeRequest, detokenize),
}
_serial_numbers = count()


class Sizes(NamedTuple):
    """A tool loop has a call and a result for every two items."""

    items: int = 2
    tools: int = 1
    properties: int = 5


USUAL = Sizes(items=200, tools=40, properties=40)


def _schema(num_properties: int) -> Json:
    """Its names are new each time, so that no cache has it. Every property is optional, which is the costly kind."""
    serial = next(_serial_numbers)
    names = (f"p{serial % 1000:03}_{index:04}" for index in range(num_properties))
    properties = {name: _PROPERTY_TYPES[index % len(_PROPERTY_TYPES)] for index, name in enumerate(names)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _body(route: str, sizes: Sizes) -> Json:
    """A call is required, so that there is a grammar."""
    if route == "/detokenize":
        return {"tokens": list(range(100, 120)) * sizes.items}
    if route == "/v1/completions":
        return {"prompt": [_TEXT] * (sizes.items // 2), "structured_outputs": {"json": _schema(sizes.properties)}}
    functions = [
        {"name": f"f{index:03}", "description": _TEXT, "parameters": _schema(sizes.properties)}
        for index in range(sizes.tools)
    ]
    history: list[Json] = [{"role": "user", "content": _TEXT}]
    ids = [f"call_{index:04}" for index in range(sizes.items // 2)]
    call = {"name": "f000", "arguments": "{}"}
    if route == "/v1/responses":  # The calls of one reply come together, and must be joined into one turn.
        history += [{"type": "function_call", "call_id": id_, **call} for id_ in ids]
        history += [{"type": "function_call_output", "call_id": id_, "output": _TEXT} for id_ in ids]
        return {
            "input": history,
            "tools": [{"type": "function", **one} for one in functions],
            "tool_choice": "required",
        }
    if route.startswith("/v1/messages"):
        for id_ in ids:
            history.append({"role": "assistant", "content": [{"type": "tool_use", "id": id_, "name": "f000"}]})
            history.append({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id_, "content": _TEXT}]})
        tools = [{**one, "input_schema": one["parameters"], "parameters": None} for one in functions]
        return {"messages": history, "tools": tools, "tool_choice": {"type": "any"}}
    for id_ in ids:
        history.append({"role": "assistant", "tool_calls": [{"id": id_, "function": call}]})
        history.append({"role": "tool", "tool_call_id": id_, "content": _TEXT})
    tools = [{"type": "function", "function": one} for one in functions]
    return {"messages": history, "tools": tools, "tool_choice": "required"}


def _cases() -> Iterator[tuple[str, str]]:
    partly = {"/detokenize": ["items"], "/v1/completions": ["items", "properties"]}
    return ((route, dimension) for route in _ROUTES for dimension in partly.get(route, Sizes._fields))


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _peak_bytes(work: Callable[[], object]) -> float:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--chat-template")
    parser.add_argument("--tool-call-parser", default="auto", choices=get_args(ToolParserName))
    parser.add_argument(
        "--repeats", type=int, default=5, help="Of this many rounds, the one with the median ratio counts."
    )
    arguments = parser.parse_args()
    options = EngineOptions(
        load_format="dummy",
        hf_overrides={"num_hidden_layers": 1, "max_position_embeddings": 2**18},
        chat_template=arguments.chat_template,
        draft=("none",),
        threads=1,
        quiet=True,
    )
    with closing(build(arguments.model, options)) as runtime:
        processor = runtime.input_processor
        model = ServedModel(processor, ChatFormat(processor, arguments.tool_call_parser), lambda *_: None)
        output = join_outputs(
            list(runtime.sync_engine.run(processor.create_requests("a", SamplingParams(max_tokens=4))))
        )
        gc.freeze()  # as the server does

        def serve(route: str, raw: bytes) -> None:
            body_type, prepare = _ROUTES[route]
            answer = prepare(parse_body(body_type, raw), model)
            if isinstance(answer, PreparedRequest):
                if grammar := processor.requests_for(answer.specs)[0].sampler.grammar:
                    grammar.mask(())
                answer = answer.writer.whole(dict.fromkeys(range(len(answer.specs)), output))
            json.dumps(answer)

        def measure(meter: Callable[[Callable[[], object]], float], route: str, sizes: Sizes) -> float:
            gc.collect()
            return meter(partial(serve, route, json.dumps(_body(route, sizes)).encode()))

        def time_round(route: str, few: Sizes, many: Sizes) -> tuple[float, float]:
            """The small requests surround the large one, and take about as long, so a busy machine slows both alike."""
            runs = [few] * (FACTOR // 2) + [many] + [few] * (FACTOR // 2)
            times = [1000 * measure(_seconds, route, sizes) for sizes in runs]
            many_ms = times.pop(FACTOR // 2)
            return sum(times) / len(times), many_ms

        print(f"{'Route':26} {'Of':10} {'Number':>13} {'Milliseconds':>17} {'Ratio':>6} {'MB':>15} {'Ratio':>6}")
        ratios = []
        for route, dimension in _cases():
            usual = getattr(USUAL, dimension)
            both = [Sizes(**{dimension: number}) for number in (usual, FACTOR * usual)]
            rounds = [time_round(route, *both) for _ in range(arguments.repeats)]
            few_ms, many_ms = sorted(rounds, key=lambda times: times[1] / times[0])[len(rounds) // 2]
            few_mb, many_mb = (measure(_peak_bytes, route, sizes) / 1e6 for sizes in both)
            ratios += [many_ms / few_ms, many_mb / few_mb]
            print(
                f"{route:26} {dimension:10} {usual:6} {FACTOR * usual:6} {few_ms:8.1f} {many_ms:8.1f} "
                f"{ratios[-2]:6.1f} {few_mb:7.2f} {many_mb:7.2f} {ratios[-1]:6.1f}"
            )
    print(f"The largest ratios are {max(ratios[::2]):.1f} for time and {max(ratios[1::2]):.1f} for memory.")
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
