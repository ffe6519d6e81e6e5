"""Converts a request's sampler to and from its form on the wire.

The grammar is not sent. Instead, the target drops the draft tokens that break it.
"""

from collections.abc import Sequence

import msgspec

from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.remote.wire import MAX_TEXT_TOKENS, SamplingSettings, WireError


def sampler_to_wire(sampler: RequestSampler, vocab_size: int) -> SamplingSettings:
    """Clamps each unbounded integer to an equivalent one that msgpack can hold."""
    params = sampler.params
    return SamplingSettings(
        seed=(sampler.seed + 2**63) % 2**64 - 2**63,  # The noise uses the seed modulo 2**64.
        end_tokens=list(sampler.end_tokens),
        min_tokens=min(params.min_tokens, MAX_TEXT_TOKENS),
        temperature=params.temperature,
        top_k=params.top_k and min(params.top_k, vocab_size),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        logit_bias=dict(params.logit_bias) if params.logit_bias else None,
    )


def sampler_from_wire(sampling: SamplingSettings, prompt: Sequence[int], vocab_size: int) -> RequestSampler:
    """Returns a sampler that has committed no output yet. Raises `WireError` if a setting is out of range."""
    settings = msgspec.structs.asdict(sampling)
    seed = settings.pop("seed")
    end_tokens = settings.pop("end_tokens")
    try:
        return RequestSampler(SamplingParams(**settings), seed, prompt, set(end_tokens), vocab_size)
    except OptionError as error:
        raise WireError(str(error)) from error
