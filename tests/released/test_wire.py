"""The frames of remote drafting. A target and a drafter from different releases must understand each other."""

import inspect
from typing import get_args

import pytest
from msgspec import msgpack

from paceline.backends.segments import ROOT
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.remote import version_1, wire
from paceline.spec_decode.tree import Node, Source
from tests.engines import runtime_with
from tests.released.fixtures import RELEASE, read_json

FRAMES = read_json(RELEASE / "wire.json")

# Fields travel by position. They are given here by name, so that two which change places are noticed.
FINGERPRINT = Fingerprint(
    digest="fb3f726eee57277426dc4f4dce929902b9b6abf3d2ab15ee01c9426de7666266",
    added_tokens={0: "<|end|>", 1: "<|turn|>"},
)
TREE = [
    Node(token=5, parent=ROOT, source=Source.MODEL, confidence=0.75),
    Node(token=6, parent=ROOT, source=Source.RUNNER_UP, confidence=0.125),
    Node(token=257, parent=0, source=Source.AGREED, confidence=0.5),
    Node(token=8, parent=0, source=Source.DISPUTED, confidence=0.25),
    Node(token=9, parent=2, source=Source.LOOKUP, confidence=0.375),
    Node(token=10, parent=4, source=Source.PREDICTION, confidence=1.0),
]
SAMPLING = wire.SamplingSettings(
    seed=2**64 - 1,
    end_tokens=[0, 1],
    min_tokens=2,
    temperature=0.7,
    top_k=40,
    top_p=0.9,
    min_p=0.05,
    repetition_penalty=1.1,
    presence_penalty=0.5,
    frequency_penalty=-0.25,
    logit_bias={7: -2.0},
)
DEFAULT_SAMPLING = wire.SamplingSettings(-1, [], 0, None, None, None, None, None, 0.0, 0.0, None)
TO_DRAFTER = {
    "hello": wire.Hello(fingerprint=FINGERPRINT, vocab_size=320),
    "open": wire.OpenSession(
        request_id=3, prompt=[1, 2], output=[200], sampling=SAMPLING, context_ratio=0.5, overlap_seconds=0.125
    ),
    "open with defaults": wire.OpenSession(4, [9], [], DEFAULT_SAMPLING, None, 0.0),
    "order": wire.RoundRequest(
        round=7,
        is_predraft=True,
        seconds=0.25,
        fanout=4,
        max_tokens_per_request=6,
        tokens_per_second=20.0,
        row_costs=[0.0, 0.5],
        items=[wire.RoundItem(request_id=3, start=2, tokens=[200, 11], max_depth=9, weight=1.5, nodes=TREE)],
    ),
    "close": wire.CloseSession(request_id=3),
}
BRANCHES = {(5, 257): wire.encode_nodes(TREE), (): wire.encode_nodes([])}
TO_TARGET = {
    "welcome": wire.Welcome(model="org/small", load=1),
    "refusal": wire.Refusal(reason="the tokenizers differ"),
    "status": wire.Status(load=2),
    "declined as overloaded": wire.Declined(request_id=3, reason="overloaded"),
    "declined as unknown": wire.Declined(request_id=4, reason="unknown"),
    "drafts": wire.RoundReply(
        round=7,
        seconds=0.5,
        drafts={
            3: wire.RequestDrafts(is_prefilling=False, by_outcome=BRANCHES),
            4: wire.RequestDrafts(is_prefilling=True, by_outcome={}),
        },
    ),
}


def as_released(message):
    """Leaves out the last field of these messages, which the release does not have and its decoder passes over."""
    frame = wire.encode(message)
    if not isinstance(message, wire.Hello | wire.Welcome | wire.OpenSession):
        return frame
    return frame[:1] + msgpack.encode(msgpack.decode(frame[1:])[:-1])


@pytest.mark.parametrize("name", FRAMES["to_drafter"])
def test_a_frame_to_the_drafter(name):
    frame = bytes.fromhex(FRAMES["to_drafter"][name])
    assert wire.decode_for_drafter(frame) == TO_DRAFTER[name]
    assert as_released(TO_DRAFTER[name]) == frame


@pytest.mark.parametrize("name", FRAMES["to_target"])
def test_a_frame_to_the_target(name):
    frame = bytes.fromhex(FRAMES["to_target"][name])
    assert wire.decode_for_target(frame) == TO_TARGET[name]
    assert as_released(TO_TARGET[name]) == frame


def test_a_tree_in_a_reply_decodes():
    reply = wire.decode_for_target(bytes.fromhex(FRAMES["to_target"]["drafts"]))
    assert version_1.drafts_after(reply, [3], [[5, 257]], 258).nodes(0) == TREE


def test_the_tokenizer_has_its_released_fingerprint():
    assert runtime_with("model", draft="none", threads=1).input_processor.tokenizer.fingerprint == FINGERPRINT


def test_every_message_class_states_its_tag():
    """A tag that msgspec derives from a class's name would change with that name."""
    for kind in {*wire.Message.__subclasses__(), *get_args(wire.ToDrafter), *get_args(wire.ToTarget)}:
        assert f'tag="{kind.__struct_config__.tag}"' in inspect.getsource(kind)
