"""Sampling through the whole engine, against transformers."""

from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from tests.engines import endless, random_prompt

PROMPT = random_prompt(9)


@pytest.fixture(scope="module")
def oracle(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)


def test_drafted_tokens_follow_the_exact_distribution(tiny, tiny_cousin, oracle):
    from tests.engines import load

    exact = {(): 1.0}
    for _ in range(4):
        tops = {path: oracle(torch.tensor([[*PROMPT, *path]])).logits[0, -1].double().topk(3) for path in exact}
        exact = {
            (*path, token): exact[path] * chance
            for path, top in tops.items()
            for token, chance in zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True)
        }
    params = [endless(4, temperature=1, top_k=3, seed=seed) for seed in range(3000)]
    results = load(tiny, draft=tiny_cousin, draft_tokens=3, max_num_batched_tokens=2048).generate(
        [PROMPT] * 3000, params
    )
    counts = Counter(tuple(result.token_ids) for result in results)
    assert set(counts) <= set(exact)
    assert (
        stats.chisquare([counts[path] for path in exact], [3000 * chance for chance in exact.values()]).pvalue > 0.001
    )
    accepted = Counter(result.speculation.num_accepted_draft_tokens for result in results)
    assert min(accepted[1], accepted[2]) > 100


def test_a_seed_gives_one_text_alone_and_beside_seven_others(self_drafting):
    seeded, unseeded = endless(30, temperature=1, seed=5), endless(30, temperature=1)
    (expected,) = self_drafting.generate(PROMPT, seeded)
    results = self_drafting.generate([PROMPT] * 8, [unseeded] * 7 + [seeded])
    assert results[7].token_ids == expected.token_ids
    assert len({tuple(result.token_ids) for result in results}) == 8


def test_the_choices_of_n_differ_and_repeat(plain, self_drafting):
    def choices(llm, seed):
        return [
            tuple(one.token_ids) for one in llm.generate(PROMPT, endless(20, temperature=1, seed=seed, n=4))[0].outputs
        ]

    assert choices(plain, 1) == choices(self_drafting, 1)
    assert len({*choices(plain, 1), *choices(plain, 2)}) == 8


def test_the_repetition_penalty_matches_transformers(self_drafting, oracle):
    expected = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=60, min_new_tokens=60, repetition_penalty=1.6)
    (result,) = self_drafting.generate(PROMPT, endless(60, repetition_penalty=1.6, logit_bias={0: -100}))
    assert result.token_ids == expected[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.7), (-1, 0.4)])
def test_presence_and_frequency_count_the_answer_alone(self_drafting, oracle, presence, frequency):
    (result,) = self_drafting.generate(PROMPT, endless(60, presence_penalty=presence, frequency_penalty=frequency))
    logits = oracle(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 :]
    for index, token in enumerate(result.token_ids):
        counts = torch.bincount(torch.tensor(result.token_ids[:index], dtype=torch.long), minlength=258)
        assert token == (logits[index] - presence * (counts > 0) - frequency * counts).argmax()


def test_logprobs_are_the_models_own_even_under_top_k_1(self_drafting, oracle):
    (result,) = self_drafting.generate(PROMPT, endless(20, temperature=0.5, top_k=1, logprobs=5))
    expected = oracle(torch.tensor([PROMPT + result.token_ids])).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    for entry, token, row in zip(result.logprobs, result.token_ids, expected, strict=True):
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(row[token].item(), abs=1e-3))
        assert list(entry.top) == row.topk(5).indices.tolist()
        assert list(entry.top.values()) == pytest.approx(row.topk(5).values.tolist(), abs=1e-3)
