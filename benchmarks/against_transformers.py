"""Compares a real model's logprobs in Paceline with those of transformers in float32.

Paceline answers a question and scores the start of a text. transformers then scores the same tokens in one pass. The
two are never in memory together.

    python benchmarks/against_transformers.py MODEL TEXT_FILE
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from paceline import LLM, Result, SamplingParams

QUESTION = [{"role": "user", "content": "Why is the sky blue? Answer in two sentences."}]
NUM_ALTERNATIVES = 5


def differences(result: Result, oracle: torch.nn.Module) -> torch.Tensor:
    """The absolute error of the logprob of each token after the first, and of the likeliest alternatives to it."""
    token_ids = result.prompt_token_ids + result.token_ids
    with torch.inference_mode():
        expected = oracle(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(-1)
    entries = [*result.prompt_logprobs[1:], *result.logprobs]
    errors = [
        logprob - row[token].item()
        for entry, row in zip(entries, expected, strict=True)
        for token, logprob in (entry.top | {entry.token_id: entry.logprob}).items()
    ]
    return torch.tensor(errors).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--characters", type=int, default=2000, help="how much of the text is scored")
    parser.add_argument("--options", default="{}", help="engine options, as a JSON object")
    arguments = parser.parse_args()

    params = SamplingParams(temperature=0, max_tokens=32, logprobs=NUM_ALTERNATIVES, prompt_logprobs=NUM_ALTERNATIVES)
    with LLM(arguments.model, **json.loads(arguments.options)) as llm:
        (chat,) = llm.chat(QUESTION, params)
        (text,) = llm.generate(arguments.text_file.read_text("utf-8")[: arguments.characters], params)
    oracle = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    for name, result in ("chat", chat), ("text", text):
        errors = differences(result, oracle)
        num_tokens = len(result.prompt_token_ids) + len(result.token_ids)
        print(f"{name}, {num_tokens} tokens: largest error {errors.max():.4f}, mean {errors.mean():.5f}", flush=True)


if __name__ == "__main__":
    main()
