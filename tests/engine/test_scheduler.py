import pytest

from paceline import OptionError
from tests.checkpoints import EOS
from tests.engines import (
    ScriptedDrafter,
    alone,
    assert_idle,
    complete,
    endless,
    greedy,
    outcome,
    random_prompt,
    runtime_with,
)


def with_pages(model, pages, drafter=None, **options):
    paged = runtime_with(model, draft="none").engine.runner
    return runtime_with(model, drafter, kv_cache_memory_bytes=pages * paged.kv_cache.page_bytes, **options)


def start(runtime, prompt, params):
    (request,) = runtime.input_processor.create_requests(prompt, params)
    runtime.engine.add(request)
    return request


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_resume_with_the_same_text_and_fresh_drafts(tiny, plain, caching):
    prompts, params = [random_prompt(20, seed) for seed in range(4)], [endless(70, temperature=1, seed=1)] * 4
    expected = alone(plain, prompts, params)
    drafter = ScriptedDrafter([result.prompt_token_ids + result.token_ids for result in expected], ["perfect"])
    runtime = with_pages(tiny, 8, drafter, draft_tokens=4, enable_prefix_caching=caching)
    results = complete(runtime, prompts, params)
    assert runtime.engine.scheduler.preemptions > 0
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert [result.speculation.draft_acceptance_rate for result in results] == [1] * 4
    assert_idle(runtime)


@pytest.mark.parametrize("length", [30, 31, 32, 33, 63, 64, 65])
def test_prompts_around_the_chunk_size_beside_a_running_request(tiny, plain, length):
    runtime = runtime_with(tiny, draft=tiny, draft_tokens=4, max_num_batched_tokens=32)
    running = start(runtime, [5], endless(60))
    runtime.engine.step()
    late = start(runtime, random_prompt(length), endless(10))
    while runtime.engine.scheduler.concurrency:
        assert running.request_id in runtime.engine.step().request_ids or running.is_removed
    assert running.tokens[1:] == plain.generate([5], endless(60))[0].token_ids
    assert late.tokens[length:] == plain.generate(random_prompt(length), endless(10))[0].token_ids


def test_a_request_too_large_for_the_pool_is_refused_at_once(tiny):
    runtime = with_pages(tiny, 4)
    for prompt, params, field in [
        (65, endless(None), "prompt"),
        (65, endless(0), "prompt"),
        (40, endless(26), "max_tokens"),
    ]:
        with pytest.raises(OptionError, match="KV cache holds 64; raise kv_cache_memory_bytes") as caught:
            runtime.input_processor.create_requests(random_prompt(prompt), params)
        assert caught.value.field == field
    results = complete(runtime, [random_prompt(40), random_prompt(40, 1)], [endless(25), endless(None)])
    assert [len(result.token_ids) for result in results] == [25, 25]


def test_every_ending_returns_the_pools_to_idle(tiny):
    runtime = runtime_with(tiny, draft=["lookup", tiny], draft_tokens=4, max_num_seqs=2, max_num_batched_tokens=40)
    endings = [
        greedy(40, min_tokens=9, logit_bias={EOS: 100}),
        endless(200, temperature=5, seed=0, stop=list("aeiou")),
        endless(9),
        endless(0),
    ]
    results = complete(runtime, [random_prompt(20)] * 4, endings)
    assert [type(result.stop_reason) for result in results] == [int, str, type(None), type(None)]
    assert_idle(runtime)

    decoding, reading, queued = (start(runtime, random_prompt(length, 9), endless(50)) for length in (5, 150, 5))
    runtime.engine.step()
    runtime.engine.step()
    assert len(decoding.tokens) > 5
    assert 0 < reading.kv.computed < 150
    assert queued.kv.pages == []
    for request in decoding, reading, queued:
        runtime.engine.remove(request)
    assert_idle(runtime)
    assert not runtime.engine.step()


def test_a_repeated_prompt_comes_from_the_cache_with_the_same_logprobs(tiny):
    runtime = runtime_with(tiny, draft=tiny, draft_tokens=4)
    (first,), (second,) = (complete(runtime, [random_prompt(100)], [endless(30, logprobs=2)]) for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 96)
    assert outcome(first) == outcome(second)
    (longer,) = complete(runtime, [random_prompt(100) + first.token_ids], [endless(1)])
    assert longer.num_cached_tokens == 128


def test_prompt_logprobs_survive_chunks_choices_and_preemption(tiny, plain):
    prompts, params = [random_prompt(length) for length in (1, 33, 50)], endless(30, prompt_logprobs=2, n=2)
    runtime = runtime_with(tiny, max_num_batched_tokens=7, kv_cache_memory_bytes=8 * 8192)
    results = complete(runtime, prompts, [params] * 3)
    assert runtime.engine.scheduler.preemptions > 0
    for result, expected in zip(results, plain.generate(prompts, params), strict=True):
        assert (outcome(result), result.prompt_logprobs) == (outcome(expected), expected.prompt_logprobs)
        assert [entry.token_id for entry in result.prompt_logprobs[1:]] == result.prompt_token_ids[1:]
    assert_idle(runtime)


def start_all(runtime, prompt, params):
    requests = runtime.input_processor.create_requests(prompt, params)
    for request in requests:
        runtime.engine.add(request)
    return requests


def steps_until_done(runtime, request):
    num_steps = 0
    while request.remaining:
        runtime.engine.step()
        num_steps += 1
    return num_steps


@pytest.mark.parametrize("is_cached", [False, True], ids=["short", "mostly cached"])
def test_a_prompt_with_little_to_prefill_passes_a_long_one(deep, is_cached):
    runtime = runtime_with(deep, draft="none")
    prompt = random_prompt(1200 if is_cached else 20, 1)
    if is_cached:
        complete(runtime, [prompt[:-10]], [endless(1)])
    long = start(runtime, random_prompt(1000), endless(1))
    runtime.engine.step()
    assert steps_until_done(runtime, start(runtime, prompt, endless(1))) == 1
    assert long.kv.computed == 256 + 64


def test_a_flood_of_short_prompts_leaves_the_oldest_half_of_the_rows(deep):
    runtime = runtime_with(deep, draft="none", max_num_batched_tokens=100)
    long = start(runtime, random_prompt(1000), endless(1))
    for step in range(10):
        assert long.kv.computed == 50 * step
        for index in range(8):
            start(runtime, random_prompt(20, 10 * step + index + 1), endless(1))
        runtime.engine.step()


def test_a_stream_gets_a_token_from_each_short_step_of_a_prefill(deep):
    runtime = runtime_with(deep, draft="none")
    long = start(runtime, random_prompt(1000), endless(1))
    stream = start(runtime, [5], endless(100))
    for step in range(1, 11):
        runtime.engine.step()
        assert (len(stream.tokens) - 1, long.kv.computed) == (step, 64 * step)


@pytest.mark.parametrize("limit", ["seats", "pages"])
def test_a_new_caller_takes_a_seat_from_a_wide_one_whose_text_stays_the_same(tiny, plain, limit):
    runtime = with_pages(tiny, 12 if limit == "pages" else 99, draft="none", max_num_seqs=4 if limit == "seats" else 99)
    params = endless(12, n=30, temperature=1, seed=3)
    wide = start_all(runtime, [5, 6], params)
    runtime.engine.step()
    assert steps_until_done(runtime, start(runtime, [7], endless(1))) <= 2
    while runtime.engine.scheduler.concurrency:
        runtime.engine.step()
    assert [one.tokens[2:] for one in wide] == [one.token_ids for one in plain.generate([5, 6], params)[0].outputs]
    assert runtime.engine.scheduler.preemptions == 1
    assert_idle(runtime)


def test_questions_on_one_document_wait_for_its_pages_instead_of_computing_them_again(deep):
    runtime = runtime_with(deep, draft="none")
    questions = [start(runtime, random_prompt(800) + [7] * (9 - index), endless(1)) for index in range(4)]
    steps_until_done(runtime, questions[-1])
    assert questions[0].num_cached_tokens == 0
    assert min(question.num_cached_tokens for question in questions[1:]) > 800 - 64


def test_waiting_choices_share_their_prompt_and_prompts_their_prediction(tiny):
    runtime = runtime_with(tiny, draft="none")
    params = endless(1, n=3, prediction="abc", logit_bias={5: 1})
    requests = runtime.input_processor.requests_for(runtime.input_processor.create_specs(["one", "two"], params))
    assert len({id(request.tokens) for request in requests}) == 2
    assert len({(id(request.prediction), id(request.sampler.params)) for request in requests}) == 1


def test_only_a_window_of_prompts_is_taken_before_they_are_answered(tiny):
    runtime, taken = runtime_with(tiny, draft="none"), []

    def prompts():
        for index in range(30):
            taken.append(index)
            yield runtime.input_processor.create_requests([5 + index], endless(1 + index % 3))

    for num_answered, _ in enumerate(runtime.sync_engine.outputs_by_prompt(prompts(), max_unfinished=4)):
        assert len(taken) == min(num_answered + 4, 30)
