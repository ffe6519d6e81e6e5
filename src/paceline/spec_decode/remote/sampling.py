"""A request's sampler, on its way to a drafter. A grammar stays behind: the target drops the drafts that break it."""

from collections.abc import Sequence

import msgspec

from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.remote.wire import MAX_TEXT_TOKENS, Sampling, WireError


def describe(sampler: RequestSampler, vocab_size: int) -> Sampling:
    params = sampler.params
    return Sampling(
        seed=(sampler.seed + 2**63) % 2**64 - 2**63,  # the noise reads it modulo 2**64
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


def rebuild(sampling: Sampling, prompt: Sequence[int]) -> RequestSampler:
    settings = msgspec.structs.asdict(sampling)
    seed, end_tokens = settings.pop("seed"), settings.pop("end_tokens")
    try:
        return RequestSampler(SamplingParams(**settings), seed, prompt, set(end_tokens))
    except OptionError as error:
        raise WireError(str(error)) from error
