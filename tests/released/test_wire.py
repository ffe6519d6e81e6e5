"""The frames of remote drafting. A peer of an earlier release is understood, or else told to upgrade."""

import inspect
from contextlib import closing
from typing import get_args

import numpy as np
import pytest
import zmq

from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import ROOT
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.remote import wire
from paceline.spec_decode.remote.client.drafter_client import Handshake
from paceline.spec_decode.remote.client.pool import DrafterPool
from tests.engines import runtime_with
from tests.released.fixtures import RELEASE, RELEASES, read_json
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import drafting_runtime

FRAMES = read_json(RELEASES / "e04683c/wire.json")
FRAMES_OF_VERSION_1 = read_json(RELEASE / "wire.json")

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
TREES = wire.pack_trees(TreeBatch.of([TREE, []]))
TO_DRAFTER = {
    "hello": wire.Hello(fingerprint=FINGERPRINT, vocab_size=320, version=2),
    "tokenizer": wire.TokenizerMessage(
        compressed_json=b"x\x9c\xab\xae\x05\x00\x01u\x00\xf9",
        num_ids=258,
        vocab_size=320,
        end_tokens=[0],
        special_tokens=[0, 1],
        chat_frames={("user", "assistant"): b"<|turn|>"},
    ),
    "open": wire.OpenSession(
        request_id=3,
        prompt=[1, 2],
        output=[200],
        sampling=SAMPLING,
        context_ratio=0.5,
        overlap_seconds=0.125,
        salt_digest=bytes(range(32)),
    ),
    "open with defaults": wire.OpenSession(4, [9], [], DEFAULT_SAMPLING, None, 0.0),
    "round": wire.ArrayRequest(
        round=7,
        is_predraft=True,
        seconds=0.25,
        fanout=4,
        max_tokens_per_request=6,
        tokens_per_second=20.0,
        row_costs=wire.pack_costs(np.array([0.0, 0.5])),
        request_ids=[3, 4],
        starts=[2, 1],
        tokens=[[200, 11], []],
        max_depths=[9, 8],
        weights=[1.5, 0.5],
        trees=TREES,
    ),
    "close": wire.CloseSession(request_id=3),
}
TO_TARGET = {
    "ask for the tokenizer": wire.AskTokenizer(),
    "welcome": wire.Welcome(model="org/small", load=1, version=2),
    "refusal": wire.Refusal(reason="the tokenizers differ"),
    "status": wire.Status(load=2),
    "declined as overloaded": wire.Declined(request_id=3, reason="overloaded"),
    "declined as unknown": wire.Declined(request_id=4, reason="unknown"),
    "trees": wire.ArrayReply(round=7, seconds=0.5, prefilling=[5], request_ids=[3, 4], trees=TREES),
}


@pytest.mark.parametrize("name", FRAMES["to_drafter"])
def test_a_frame_to_the_drafter(name):
    frame = bytes.fromhex(FRAMES["to_drafter"][name])
    assert wire.decode_for_drafter(frame) == TO_DRAFTER[name]
    assert wire.encode(TO_DRAFTER[name]) == frame


@pytest.mark.parametrize("name", FRAMES["to_target"])
def test_a_frame_to_the_target(name):
    frame = bytes.fromhex(FRAMES["to_target"][name])
    assert wire.decode_for_target(frame) == TO_TARGET[name]
    assert wire.encode(TO_TARGET[name]) == frame


def test_a_tree_in_a_reply_decodes():
    reply = wire.decode_for_target(bytes.fromhex(FRAMES["to_target"]["trees"]))
    assert wire.unpack_trees(reply.trees, 2, 258).nodes(0) == TREE


def test_a_target_of_version_1_is_told_to_upgrade(caplog):
    runtime, listener = drafting_runtime("model")
    with closing(listener), zmq.Context() as context, context.socket(zmq.DEALER) as target:
        target.linger = 0
        target.connect(listener.address)
        target.send(bytes.fromhex(FRAMES_OF_VERSION_1["to_drafter"]["hello"]))
        eventually(lambda: runtime.engine.step() or target.poll(0))
        frame = target.recv()
    assert frame[:10] == bytes.fromhex(FRAMES_OF_VERSION_1["to_target"]["refusal"])[:10]  # So that it can read it.
    for text in str(wire.decode_for_target(frame)), caplog.text:
        assert "speaks version 1" in text
        assert "upgrade Paceline on the target" in text
    assert (runtime.service.sessions.targets, runtime.service.sessions.counts.refusals) == ({}, 1)


def test_a_drafter_of_version_1_is_not_used(caplog):
    with zmq.Context() as context, context.socket(zmq.ROUTER) as drafter:
        drafter.linger = 0
        address = f"tcp://127.0.0.1:{drafter.bind_to_random_port('tcp://127.0.0.1')}"
        with closing(DrafterPool([address], None, Handshake(TO_DRAFTER["hello"], None))) as pool:
            identity, _ = drafter.recv_multipart()
            drafter.send_multipart([identity, bytes.fromhex(FRAMES_OF_VERSION_1["to_target"]["welcome"])])
            eventually(lambda: "upgrade Paceline on the drafter" in caplog.text)
            assert pool.least_loaded() is None


def test_the_tokenizer_has_its_released_fingerprint():
    assert runtime_with("model", draft="none", threads=1).input_processor.tokenizer.fingerprint == FINGERPRINT


def test_every_message_class_states_its_tag():
    """A tag that msgspec derives from a class's name would change with that name."""
    for kind in {*wire.Message.__subclasses__(), *get_args(wire.ToDrafter), *get_args(wire.ToTarget)}:
        assert f'tag="{kind.__struct_config__.tag}"' in inspect.getsource(kind)
