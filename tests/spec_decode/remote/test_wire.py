"""The decoder takes any bytes, and gives a message or a WireError."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.noise import noise_key
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import ROOT
from paceline.loader.fingerprint import Fingerprint
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.sampling import sampler_from_wire, sampler_to_wire

TREE = [Node(5, ROOT, Source.MODEL, 0.75), Node(9, 0, Source.LOOKUP, 0.5)]
SAMPLING = wire.SamplingSettings(-1, [0], 2, 0.5, 3, None, None, 1.5, 0.0, 0.25, {7: -2.0})
TREES = wire.pack_trees(TreeBatch.of([TREE]))
TO_DRAFTER = [
    wire.Hello(Fingerprint("ab", {1: "<s>"}), 258, 2),
    wire.OpenSession(3, [1, 2], [300], SAMPLING, 0.5, 0.125),
    wire.ArrayRequest(
        7, True, 0.25, 4, 5, 2.0, wire.pack_costs(np.array([0, 0.5])), [3], [3], [[4]], [9], [1.0], TREES
    ),
    wire.CloseSession(3),
]
TO_TARGET = [
    wire.Welcome("m", 1, 2),
    wire.Refusal("no"),
    wire.Status(2),
    wire.Declined(3, "overloaded"),
    wire.ArrayReply(7, 0.5, [4], [3], TREES),
]
FRAMES = [wire.encode(message) for message in TO_DRAFTER + TO_TARGET]


def decode_every_way(frame):
    with suppress(wire.WireError):
        message = wire.decode_for_drafter(frame)
        if isinstance(message, wire.OpenSession):
            assert sampler_from_wire(message.sampling, message.prompt, 258).edits
        if isinstance(message, wire.ArrayRequest):
            assert wire.unpack_costs(message.row_costs).min() >= 0
            assert wire.unpack_trees(message.trees, len(message.request_ids), 258).is_valid(258)
    with suppress(wire.WireError):
        message = wire.decode_for_target(frame)
        if isinstance(message, wire.ArrayReply):
            assert wire.unpack_trees(message.trees, len(message.request_ids), 258).after(np.array([[5]])).is_valid(258)


def test_messages_come_back_as_they_were():
    assert [wire.decode_for_drafter(wire.encode(message)) for message in TO_DRAFTER] == TO_DRAFTER
    assert [wire.decode_for_target(wire.encode(message)) for message in TO_TARGET] == TO_TARGET


def test_numpy_scalars_travel_as_numbers():
    numpy_reply = wire.ArrayReply(np.int64(7), np.float64(0.5), [4], [3], TREES)
    assert wire.encode(numpy_reply) == FRAMES[-1]


@pytest.mark.parametrize("frame", FRAMES, ids=range(len(FRAMES)))
def test_every_cut_and_every_change_of_one_byte(frame):
    for place in range(len(frame)):
        for decode in wire.decode_for_drafter, wire.decode_for_target:
            with pytest.raises(wire.WireError):
                decode(frame[:place])
        for byte in range(256):
            decode_every_way(frame[:place] + bytes([byte]) + frame[place + 1 :])


@settings(max_examples=1500)
@given(st.sampled_from(FRAMES), st.lists(st.tuples(st.integers(1, 120), st.integers(0, 9), st.binary(max_size=9))))
def test_spliced_frames(frame, splices):
    for start, length, insert in splices:
        frame = frame[:start] + insert + frame[start + length :]
    decode_every_way(frame)


@pytest.mark.parametrize(
    "body",
    [
        b"\x93\xa6Status\x01" + b"\x91" * 10**6,  # in a field of a later version, which is skipped
        b"\x95\xa4Open\x01\xdd\xff\xff\xff\xff",
        b"\x92\xa7Refusal\xdb\xff\xff\xff\xff",
        b"\x92\xa7Refusal\xa2\xff\xfe",
        bytes(wire.MAX_MESSAGE_BYTES),
    ],
    ids=["deep", "endless list", "endless text", "not UTF-8", "oversized"],
)
def test_frames_that_claim_too_much(body):
    for decode in wire.decode_for_drafter, wire.decode_for_target:
        with pytest.raises(wire.WireError):
            decode(b"\x01" + body)


@pytest.mark.parametrize("seed", [0, -(2**63), 2**63, 2**64 - 1])
def test_the_drafter_draws_as_the_target_does(seed):
    params = SamplingParams(
        temperature=0.7, top_k=10**30, top_p=0.9, min_p=0.1, min_tokens=10**30, logit_bias={3: 1.5},
        repetition_penalty=1.2, presence_penalty=0.5, frequency_penalty=-1,
    )  # fmt: skip
    original = RequestSampler(params, seed, [1, 2], {0}, 258)
    opened = wire.decode_for_drafter(
        wire.encode(wire.OpenSession(0, [1, 2], [], sampler_to_wire(original, 258), None, 0.0))
    )
    copy = sampler_from_wire(opened.sampling, opened.prompt, 258)
    assert copy.settings._replace(min_end_position=0) == original.settings._replace(min_end_position=0)
    assert copy.settings.min_end_position > wire.MAX_TEXT_TOKENS
    assert noise_key(copy.seed, 5) == noise_key(seed, 5)
    assert all((mine.values == theirs.values).all() for mine, theirs in zip(copy.edits, original.edits, strict=True))
