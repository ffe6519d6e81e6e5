"""The decoder takes any bytes, and gives a message or a WireError."""

import struct
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.backends.noise import noise_key
from paceline.backends.segments import ROOT
from paceline.loader.fingerprint import Fingerprint
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.remote import version_1, wire
from paceline.spec_decode.remote.sampling import sampler_from_wire, sampler_to_wire
from paceline.spec_decode.tree import Node, Source, TreeBatch
from tests.spec_decode.trees import by_path, trees_of

TREE = [Node(5, ROOT, Source.MODEL, 0.75), Node(9, 0, Source.LOOKUP, 0.5)]
SAMPLING = wire.SamplingSettings(-1, [0], 2, 0.5, 3, None, None, 1.5, 0.0, 0.25, {7: -2.0})
TO_DRAFTER = [
    wire.Hello(Fingerprint("ab", {1: "<s>"}), 258),
    wire.OpenSession(3, [1, 2], [300], SAMPLING, 0.5, 0.125),
    wire.RoundRequest(7, True, 0.25, 4, 5, 2.0, [0.0, 0.5], [wire.RoundItem(3, 3, [4], 9, 1.0, TREE)]),
    wire.CloseSession(3),
]
TO_TARGET = [
    wire.Welcome("m", 1),
    wire.Refusal("no"),
    wire.Status(2),
    wire.Declined(3, "overloaded"),
    wire.RoundReply(7, 0.5, {3: wire.RequestDrafts(False, {(5, 9): wire.encode_nodes(TREE)})}),
]
ARRAY_REQUEST = version_1.new_request(TO_DRAFTER[2], 258)
ARRAY_REPLY = wire.ArrayReply(7, 0.5, [4], [3], wire.pack_trees(TreeBatch.of([TREE])))
OLD_FRAMES = [wire.encode(message) for message in TO_DRAFTER + TO_TARGET]
FRAMES = [wire.encode(ARRAY_REQUEST), wire.encode(ARRAY_REPLY), *OLD_FRAMES]


def decode_every_way(frame):
    with suppress(wire.WireError):
        message = wire.decode_for_drafter(frame)
        if isinstance(message, wire.OpenSession):
            assert sampler_from_wire(message.sampling, message.prompt, 258).edits
        if isinstance(message, wire.RoundRequest):
            message = version_1.new_request(message, 258)
        if isinstance(message, wire.ArrayRequest):
            assert wire.unpack_costs(message.row_costs).min() >= 0
            assert wire.unpack_trees(message.trees, len(message.request_ids), 258).is_valid(258)
    with suppress(wire.WireError):
        message = wire.decode_for_target(frame)
        if isinstance(message, wire.RoundReply):
            assert version_1.drafts_after(message, [3], [[5, 9]], 258).is_valid(258)
        if isinstance(message, wire.ArrayReply):
            assert wire.unpack_trees(message.trees, len(message.request_ids), 258).after(np.array([[5]])).is_valid(258)


def test_messages_come_back_as_they_were():
    assert [wire.decode_for_drafter(wire.encode(message)) for message in TO_DRAFTER] == TO_DRAFTER
    assert [wire.decode_for_target(wire.encode(message)) for message in TO_TARGET] == TO_TARGET


def test_numpy_scalars_travel_as_numbers():
    assert wire.encode(wire.RoundReply(np.int64(3), np.float64(0.5), {})) == wire.encode(wire.RoundReply(3, 0.5, {}))


def test_the_layout_of_version_1_stays():
    nodes = [[5, -1, 3, 0.75], [9, 0, 1, 0.5]]
    assert {frame[0] for frame in OLD_FRAMES} == {1}
    assert [msgspec.msgpack.decode(frame[1:]) for frame in OLD_FRAMES] == [
        # A peer of version 1 passes over the last field of Hello, Open and Welcome.
        ["Hello", {"digest": "ab", "added_tokens": {1: "<s>"}}, 258, 1],
        ["Open", 3, [1, 2], [300], [-1, [0], 2, 0.5, 3, None, None, 1.5, 0.0, 0.25, {7: -2.0}], 0.5, 0.125, b""],
        ["Order", 7, True, 0.25, 4, 5, 2.0, [0.0, 0.5], [[3, 3, [4], 9, 1.0, nodes]]],
        ["Close", 3],
        ["Welcome", "m", 1, 1],
        ["Refusal", "no"],
        ["Status", 2],
        ["Declined", 3, "overloaded"],
        ["Drafts", 7, 0.5, {3: [False, {(5, 9): nodes}]}],
    ]


def test_the_layout_of_version_2_stays():
    trees = [2, struct.pack("<2i", 5, 9), struct.pack("<2h", -1, 0), bytes([3, 1]), struct.pack("<2f", 0.75, 0.5)]
    assert [(frame[0], msgspec.msgpack.decode(frame[1:])) for frame in FRAMES[:2]] == [
        (2, ["Round", 7, True, 0.25, 4, 5, 2.0, struct.pack("<2f", 0, 0.5), [3], [3], [[4]], [9], [1.0], trees]),
        (2, ["Trees", 7, 0.5, [4], [3], trees]),
    ]
    assert version_1.old_request(ARRAY_REQUEST, 258) == TO_DRAFTER[2]


def test_predrafts_are_split_by_their_outcomes_for_a_target_of_version_1():
    node = Source.MODEL, 0.5
    trees = trees_of(dict.fromkeys([(1,), (2,), (1, 11), (1, 12), (2, 21), (1, 11, 111), (1, 11, 111, 1111)], node))
    reply = version_1.old_reply(wire.ArrayReply(7, 0.5, [4], [3], wire.pack_trees(trees)), trees_of({(1,): node}), 2000)
    assert reply.drafts[4] == wire.RequestDrafts(True, {})
    subtrees = {key: version_1.drafts_after(reply, [3], [key], 2000) for key in reply.drafts[3].by_outcome}
    assert {key: list(by_path(tree)) for key, tree in subtrees.items()} == {
        (2,): [(21,)],
        (1, 11): [(111,), (111, 1111)],
    }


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
        FRAMES[-1][1 : FRAMES[-1].index(bytes(wire.encode_nodes(TREE)))] + b"\x91" * 10**6,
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
