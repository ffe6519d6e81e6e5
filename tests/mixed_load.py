"""A load of unlike requests that come, go and are aborted at random, and are preempted."""

import random
from dataclasses import replace

from paceline.engine.outputs import join_outputs
from tests.checkpoints import GEMMA4_EDGE, MOE, QWEN35, write_checkpoint, write_relabelled
from tests.engines import assert_idle, complete, endless, greedy, random_prompt
from tests.heads import write_dflash, write_head

VIEW = {"kv_budget": 32, "kv_sink": 16, "kv_window": 16}
DEFERRED = {"verify": "deferred", "refresh_interval": 8, **VIEW}
# Each has the target's config and the engine's options, in which a name of `_PLACES` stands for a folder.
SETUPS = {
    "draft model": ({}, {"draft": ["lookup", "cousin"]}),
    "head": ({}, {"draft": ["history", "head"]}),
    "block head": ({}, {"draft": ["dflash"]}),
    "translated": ({}, {"draft": ["lookup", "relabelled"], **DEFERRED}),
    "experts": (MOE, {"draft": ["cousin"]}),
    "windows": (GEMMA4_EDGE, {"draft": ["cousin"]}),
    "recurrent": (QWEN35, {"draft": ["cousin"]}),
    "deferred": ({}, {"draft": ["cousin"], **DEFERRED}),
    "deferred with a head": ({}, {"draft": ["lookup", "head"], **DEFERRED}),
    "deferred and recurrent": (QWEN35, {"draft": ["cousin"], **DEFERRED}),
    "offloaded": ({"num_hidden_layers": 8}, {"draft": ["lookup"], "kv_offload": "store", **VIEW}),
    "disk": ({}, {"draft": ["lookup"], "prefix_cache_dir": "store"}),
}
_PLACES = {
    "cousin": lambda folder, config: write_checkpoint(folder / "cousin", noise=0.005, **config),
    "relabelled": lambda folder, config: write_relabelled(folder / "model", folder / "relabelled"),
    "head": lambda folder, config: write_head(folder / "head"),
    "dflash": lambda folder, config: write_dflash(folder / "dflash"),
    "store": lambda folder, config: folder / "store",
}


def set_up(name, folder):
    """Writes a set-up's models, and returns the target's folder and the options."""
    config, options = SETUPS[name]
    model = write_checkpoint(folder / "model", **config)

    def placed(value):
        if isinstance(value, list):
            return list(map(placed, value))
        return _PLACES[value](folder, config) if value in _PLACES else value

    limits = {"max_num_seqs": 5, "max_num_batched_tokens": 96, "draft_tokens": 5, "draft_quantization": "none"}
    return model, limits | {key: placed(value) for key, value in options.items()}


def some_requests(count, max_prompt, max_answer, seed=0):
    """Returns prompts, some of which share a prefix, and their parameters."""
    rng = random.Random(seed)

    def some_params():
        length, seed = rng.randrange(1, max_answer), rng.randrange(1000)
        few_tokens = {"logit_bias": {5: 30, 6: 30, 8: 30, 70: 28}}  # Even a random head then drafts some of the text.
        kinds = [
            endless(length),
            endless(length, speculative=False, prompt_logprobs=1),
            endless(length, temperature=1, seed=seed, top_p=0.9, top_k=rng.choice([0, 20]), logprobs=2),
            endless(length, temperature=0.7, seed=seed, repetition_penalty=1.2, frequency_penalty=0.5),
            endless(length, temperature=1, seed=seed, logprobs=0, **few_tokens),
            endless(length, temperature=1, seed=seed, stop_token_ids=[70], **few_tokens),
            endless(length, temperature=1, seed=seed, stop=["$%'"], **few_tokens),
            greedy(length, json_schema={"type": "array", "items": {"type": "integer"}, "minItems": 20}),
        ]
        return rng.choice(kinds)

    prompts = [random_prompt(rng.randrange(1, max_prompt), rng.randrange(8)) for _ in range(count)]
    return prompts, [some_params() for _ in prompts]


def run(runtime, prompts, params, seed=0):
    """Returns each request's joined output, which is None or unfinished if it was aborted."""
    rng, engine = random.Random(seed), runtime.text_engine
    requests = [runtime.input_processor.create_requests(*one)[0] for one in zip(prompts, params, strict=True)]
    for index, request in enumerate(requests):  # A new caller takes a seat from the one that has the most.
        request.caller_id = index // 5
    outputs = {request.request_id: [] for request in requests}
    waiting, to_abort, aborted = requests[::-1], requests[3::7], set()
    while waiting or runtime.engine.scheduler.concurrency:
        for _ in range(min(rng.randrange(3), len(waiting))):
            engine.add(waiting.pop())
        for output in engine.step():
            assert output.request_id not in aborted
            outputs[output.request_id].append(output)
        for request in [request for request in to_abort if request.kv.pages and rng.random() < 0.2]:
            engine.remove(request)
            aborted.add(request.request_id)
    assert not engine.step()
    assert_idle(runtime)
    joined = [join_outputs(own) if own else None for own in outputs.values()]
    assert all(id_ in aborted or output.finish_reason for id_, output in zip(outputs, joined, strict=True))
    return joined


def answers_alone(plain_runtime, prompts, params):
    pairs = zip(prompts, params, strict=True)
    return [complete(plain_runtime, [prompt], [replace(one, speculative=False)])[0] for prompt, one in pairs]


def assert_each_is_its_answer_alone(outputs, answers):
    for output, alone in zip(outputs, answers, strict=True):
        count = len(output.token_ids) if output and not output.finish_reason else None
        assert output is None or output.token_ids == alone.token_ids[:count]
        if output and output.finish_reason:
            assert (output.text, output.finish_reason) == (alone.text, alone.finish_reason)
        if output:
            assert output.logprobs == (alone.logprobs and alone.logprobs[:count])
            assert output.prompt_logprobs == (alone.prompt_logprobs and alone.prompt_logprobs[1:])
