import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import EOS
from tests.engines import endless, random_prompt
from tests.server.servers import NAME, events, read_metrics


def test_batched_prompts_and_choices_match_the_python_api(server, plain):
    prompts = ["abc", "the second"]
    answer = server.openai.completions.create(
        model=NAME, prompt=prompts, n=2, seed=3, max_tokens=9, extra_body={"ignore_eos": True}
    )
    expected = plain.generate(prompts, endless(9, n=2, seed=3, temperature=1))
    assert [(one.index, one.text) for one in answer.choices] == list(
        enumerate(choice.text for result in expected for choice in result.outputs)
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (13, 36, 49)


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_joins_to_the_whole_answer(server, echo):
    fields = {"prompt": [[5, 6, 7], [8, 9]], "n": 2, "seed": 1, "temperature": 1, "logprobs": 2, "echo": echo}
    whole = server.complete(**fields, return_token_ids=True).json()
    *chunks, last = events(
        server.complete(**fields, return_token_ids=True, stream=True, stream_options={"include_usage": True})
    )
    assert (last["choices"], last["usage"], list(last["metrics"])) == ([], whole["usage"], ["speculative_decoding"])
    for choice in whole["choices"]:
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == choice["index"]]
        assert "".join(part["text"] for part in own) == choice["text"]
        assert [token for part in own for token in part["token_ids"]] == choice["token_ids"]
        assert [part["finish_reason"] for part in own] == [None] * (len(own) - 1) + [choice["finish_reason"]]
        for key, values in choice["logprobs"].items():
            assert [value for part in own for value in part["logprobs"][key]] == values


def test_usage_is_streamed_only_as_asked(server):
    assert all(chunk["choices"] and "usage" not in chunk for chunk in events(server.complete(stream=True)))
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(server.complete(stream=True, stream_options=options, ignore_eos=True, stop=None, best_of=1))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [16, 16]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_whole_prompt_each_time_as_transformers_does(server, tiny, max_tokens):
    prompt = random_prompt(70, seed=max_tokens)
    logprobs = AutoModelForCausalLM.from_pretrained(tiny)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = [logprobs[position, token].item() for position, token in enumerate(prompt[1:])]
    for _ in range(2):
        answer = server.complete([prompt], echo=True, logprobs=1, max_tokens=max_tokens, logit_bias={EOS: 100}).json()
        scores = answer["choices"][0]["logprobs"]
        assert {len(values) for values in scores.values()} == {70 + max_tokens}
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        assert scores["token_logprobs"][1:70] == pytest.approx(expected, abs=1e-3)
        best = [max(top.values()) for top in scores["top_logprobs"][1:70]]
        assert best == pytest.approx(logprobs[:-1].amax(-1).tolist(), abs=1e-3)


def test_prompt_logprobs_in_vllms_shape(server):
    first, *rows = server.complete([9, 8, 7], prompt_logprobs=2).json()["choices"][0]["prompt_logprobs"]
    assert first is None
    for token, row in zip(["8", "7"], rows, strict=True):
        ranked = sorted(row.values(), key=lambda entry: -entry["logprob"])
        assert token in row
        assert [entry["rank"] for entry in ranked[:2]] == [1, 2]


def test_logprobs_are_the_same_without_drafts_and_finite_under_top_k(server):
    fields = {"logprobs": 5, "top_k": 1, "temperature": 1, "max_tokens": 30, "ignore_eos": True}
    drafted, undrafted = (server.complete(**fields, speculative=flag) for flag in (True, False))
    assert "Infinity" not in drafted.text
    assert drafted.json()["choices"] == undrafted.json()["choices"]
    assert drafted.json()["metrics"]["speculative_decoding"]["mean_acceptance_length"] > 2
    assert undrafted.json()["metrics"]["speculative_decoding"]["num_draft_tokens"] == 0


def test_usage_and_series_count_cached_tokens(server):
    before = read_metrics(server.http)
    answers = [server.complete(random_prompt(40, seed=9), ignore_eos=True).json() for _ in range(2)]
    assert [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers] == [0, 32]
    gained = {name: value - before.get(name, 0) for name, value in read_metrics(server.http).items()}
    accepted = sum(answer["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] for answer in answers)
    expected = {"prompt_tokens_total": 80, "generation_tokens_total": 32, "prefix_cache_hits_total": 32}
    expected |= {"time_to_first_token_seconds_count": 2, "request_success_total[length]": 2}
    assert (expected | {"spec_decode_num_accepted_tokens_total": accepted}).items() <= gained.items()


def test_models_tokenize_and_detokenize(server):
    (model,) = server.openai.models.list()
    assert (model.id, model.root, model.max_model_len) == (NAME, "/the/root", 256)
    assert server.openai.models.retrieve(NAME) == model
    for body, text in [
        ({"prompt": "né"}, "né"),
        ({"messages": [{"role": "user", "content": "a"}]}, "<|turn|>user:a<|turn|>assistant:"),
    ]:
        tokens = server.http.post("/tokenize", json=body).json()["tokens"]
        assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


@pytest.mark.real_model
def test_offsets_point_at_their_tokens(real):
    choice = real.complete("Café 🎉 costs 1, 2, 3,", echo=True, logprobs=0, max_tokens=8).json()["choices"][0]
    pairs = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    whole = [(token, offset) for token, offset in pairs if "\\x" not in token]
    assert len(whole) > 15
    assert all(choice["text"].startswith(token, offset) for token, offset in whole)
