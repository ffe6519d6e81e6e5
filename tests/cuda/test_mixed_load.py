"""Under a load with aborts and preemption, each answer is that of the same request alone, in float32.

The interpreter gets a few requests in one set-up. `make gpu-check` gives a GPU many in each.
"""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from paceline.backends.cuda.kernels.common import INTERPRETED
from tests.checkpoints import GEMMA4_EDGE, MOE, QWEN35, write_checkpoint
from tests.engines import assert_idle, complete, endless, greedy, random_prompt, runtime_with
from tests.heads import write_head

pytestmark = pytest.mark.cuda

VIEW = {"kv_budget": 32, "kv_sink": 16, "kv_window": 16}
SETUPS = {
    "draft model": ({}, {"draft": "cousin"}),
    "head": ({}, {"draft": "head"}),
    "experts": (MOE, {"draft": "cousin"}),
    "windows": (GEMMA4_EDGE, {"draft": "cousin"}),
    "recurrent": (QWEN35, {"draft": "cousin"}),
    "deferred": ({}, {"draft": "cousin", "verify": "deferred", **VIEW}),
    "offloaded": ({"num_hidden_layers": 8}, {"draft": "lookup", "kv_offload": "cpu", **VIEW}),
    "disk": ({}, {"draft": "lookup", "prefix_cache_dir": "disk"}),
}
NUM_REQUESTS, MAX_PROMPT, MAX_ANSWER = (4, 20, 5) if INTERPRETED else (120, 170, 60)


def some_params(rng):
    length, seed = rng.randrange(2, MAX_ANSWER), rng.randrange(1000)
    return rng.choice(
        [
            endless(length),
            endless(length, temperature=1, seed=seed, top_p=0.9, top_k=rng.choice([0, 20])),
            endless(length, temperature=0.7, seed=seed, repetition_penalty=1.2),
            greedy(length, json_schema={"type": "array", "items": {"type": "integer"}, "minItems": 20}),
        ]
    )


@pytest.mark.parametrize("name", list(SETUPS)[: 1 if INTERPRETED else None])
def test_each_answer_is_that_of_the_request_alone(tmp_path, name):
    (config, options), rng = SETUPS[name], random.Random(0)
    model = write_checkpoint(tmp_path / "model", **config)
    places = {
        "cousin": lambda: write_checkpoint(tmp_path / "cousin", noise=0.005, **config),
        "head": lambda: write_head(tmp_path / "head"),
        "disk": lambda: tmp_path / "disk",
    }
    options = {key: places[value]() if value in places else value for key, value in options.items()}
    options |= {"max_num_seqs": 16, "max_num_batched_tokens": 96, "kv_cache_memory_bytes": 2**20}
    prompts = [random_prompt(rng.randrange(1, MAX_PROMPT), rng.randrange(8)) for _ in range(NUM_REQUESTS)]
    params = [some_params(rng) for _ in prompts]
    with closing(runtime_with(model, device="cuda", draft_tokens=3, draft_quantization="none", **options)) as runtime:
        engine, answers = runtime.text_engine, {}
        requests = [runtime.input_processor.create_requests(*one)[0] for one in zip(prompts, params, strict=True)]
        waiting, aborted = requests[::-1], {request.request_id: request for request in requests[3::7]}
        while waiting or runtime.engine.scheduler.concurrency:
            for _ in range(min(rng.randrange(4), len(waiting))):
                engine.add(waiting.pop())
            for output in engine.step():
                answers.setdefault(output.request_id, []).extend(output.token_ids)
                if output.request_id in aborted and not output.is_last:
                    engine.remove(aborted[output.request_id])
        engine.step()
        assert_idle(runtime)
    with closing(runtime_with(model, backend="reference", draft="none")) as reference:
        expected = complete(reference, prompts, [replace(one, speculative=False) for one in params])
    for request, result in zip(requests, expected, strict=True):
        answer = answers[request.request_id]
        assert answer == result.token_ids[: len(answer) if request.request_id in aborted else None]
