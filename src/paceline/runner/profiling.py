"""Measures what a model's forward passes cost on this machine."""

from functools import partial

import numpy as np

from paceline.backends.segments import (
    PAGE_TOKENS,
    Segment,
    SegmentBatch,
    ints,
    pages_for,
)
from paceline.kv_cache.allocator import PoolSizes
from paceline.models.spec import MoeSpec
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner

_TOKEN_STRIDE = 7919  # A timed pass has unlike tokens, since a mixture would route equal ones to the same experts.


def measure_latency(runner: ModelRunner) -> LatencyModel:
    """Fits a latency model to a few passes."""
    traits, row_bytes = runner.backend.traits, bytes_per_pass(runner, 0)
    unfitted = LatencyModel(
        floor_seconds=0.0,
        row_seconds=0.0,
        slot_share=runner.kv_cache.page_bytes / PAGE_TOKENS / row_bytes,
        slot_row_seconds=min(time_attention(runner) for _ in range(3)),
        idle_expert_share=_idle_expert_bytes(runner) / row_bytes,
        active_experts=_active_experts(runner),
        padded_rows=ints(traits.padded_rows),
    )
    return unfitted.fitted(partial(time_pass, runner), traits.probe_rows)


def time_pass(runner: ModelRunner, num_rows: int, context: int = 0) -> float:
    """Measures the seconds that logits for `num_rows` tokens take, after `context` slots of arbitrary KV."""
    seq_len = context + num_rows
    token_ids = [row * _TOKEN_STRIDE % runner.vocab_size for row in range(num_rows)]
    with runner.borrowed_pages(context + 1) as pages:  # the rows share a page, so any KV cache has room for them
        table = pages.take(range(pages_for(seq_len)), axis=-1, mode="clip")
        segments = SegmentBatch.of([Segment(token_ids, range(context, seq_len), seq_len, table, logit_rows=num_rows)])
        started = runner.backend.mark_time()
        runner.run(segments)
        return runner.backend.seconds_between(started, runner.backend.mark_time())


def time_attention(runner: ModelRunner) -> float:
    """Measures the seconds of arithmetic that one row takes to attend to one slot, in all full layers together."""
    backend, traits = runner.backend, runner.backend.traits
    num_rows, num_slots = traits.num_probe_rows, traits.num_probe_pages * PAGE_TOKENS
    attention = backend.new_attention(scale=1.0, rope=None, query_norm=None, key_norm=None)
    seconds = 0.0
    with runner.borrowed_pages(1) as page:  # one page is read again and again, so that memory plays no part
        segment = Segment([0] * num_rows, range(num_rows), num_slots, page.repeat(traits.num_probe_pages, axis=-1))
        plans = runner.kv_cache.plan(SegmentBatch.of([segment])).plans
        layout = runner.kv_cache.layout
        for index in layout.full_groups:
            group, plan = layout.groups[index], plans[index]
            num_layers = sum(place.group == index for place in layout.places)
            width = (len(group.heads.queries) + 2 * len(group.heads.keys)) * group.shape.head_dim
            qkv = backend.from_host(np.zeros((num_rows, width), np.float32))
            started = backend.mark_time()
            backend.attend(qkv, plan, 0, attention)
            seconds += backend.seconds_between(started, backend.mark_time()) * num_layers
    return seconds / num_rows / num_slots


def bytes_per_pass(runner: ModelRunner, context: int) -> int:
    """The bytes that a forward pass of one row reads, after `context` tokens."""
    weight_bytes = runner.inventory.multiplied_bytes(runner.backend) - _idle_expert_bytes(runner)
    layout = runner.kv_cache.layout
    read = PoolSizes(pages_for(context), pages_for(min(context, layout.window_reach)), states=1)
    return weight_bytes + layout.num_bytes(runner.backend, read)


def _active_experts(runner: ModelRunner) -> float:
    """The fraction of a layer's experts that one row is routed to."""
    mixtures = [layer.mlp for layer in runner.decoder.spec.layers if isinstance(layer.mlp, MoeSpec)]
    return mixtures[0].routing.active / mixtures[0].num_experts if mixtures else 1.0


def _idle_expert_bytes(runner: ModelRunner) -> int:
    return round(runner.inventory.expert_bytes(runner.backend) * (1 - _active_experts(runner)))
