"""Logits from Paceline and from transformers, the oracle."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.engines import runtime_with


def runner_logits(runner, tokens):
    """Prefills all but the last three tokens, so that those attend to KV from an earlier pass."""
    return np.concatenate([runner.backend.to_host(logits) for logits in runner.text_logits(tokens, len(tokens) - 3)])


def our_logits(folder, tokens, **options):
    runtime = runtime_with(folder, draft="none", **{"kv_cache_dtype": "float32"} | options)
    return runner_logits(runtime.engine.runner, tokens)


def oracle_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def oracle_logits(folder, tokens):
    return oracle_model(folder)(torch.tensor([tokens])).logits[0].numpy()
