"""A target or a drafter that knows only version 1 of the wire works with one that knows version 2.

tests/released/test_wire.py holds the frames of version 1 to the bytes that its release wrote.
"""

import pytest
from msgspec import msgpack

from paceline.spec_decode.remote import sockets, wire
from tests.checkpoints import write_relabelled
from tests.engines import complete, endless, outcome, random_prompt
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import accepted_with_same_tokens, target_of, wait_until_empty
from tests.spec_decode.remote.test_drafting import SAMPLED, verify_until_the_drafter_is_done

pytestmark = pytest.mark.usefixtures("patient_target")


@pytest.fixture
def frames(monkeypatch):
    """The handshakes lose their last field, so each side takes the other for that release. Returns the kinds sent."""
    encode, kinds = wire.encode, set()

    def encode_as_released(message):
        kinds.add(type(message))
        frame = encode(message)
        if isinstance(message, wire.Hello | wire.Welcome):
            return frame[:1] + msgpack.encode(msgpack.decode(frame[1:])[:-1])
        return frame

    monkeypatch.setattr(sockets, "encode", encode_as_released)
    return kinds


def assert_only_version_1(kinds):
    assert {wire.RoundRequest, wire.RoundReply} <= kinds
    assert {kind.frame_version for kind in kinds} == {1}


@pytest.mark.parametrize("settings", [{}, SAMPLED])
def test_repairs_and_predrafts_are_accepted(tiny, plain, cousin, frames, settings):
    with target_of(tiny, cousin.address, "lookup", draft_mode="ordinary") as target:
        verify_until_the_drafter_is_done(target, cousin)
        assert accepted_with_same_tokens(target, plain, requests=4, **settings) > 40
        assert min(target.remote.predrafts.survived, target.remote.predrafts.rolled_back) > 0
        wait_until_empty(cousin.http)
    assert_only_version_1(frames)


def test_no_predraft_is_lost_in_conversion(tiny, plain, twin, frames):
    with target_of(tiny, twin.address, draft_mode="parallel", draft_fanout=1, draft_tokens=1) as target:
        verify_until_the_drafter_is_done(target, twin)
        (result,) = complete(target, [random_prompt(70)], [endless(41)])
        assert outcome(result) == outcome(plain.generate(random_prompt(70), endless(41))[0])
        assert (target.remote.predrafts.rolled_back, result.speculation.num_accepted_draft_tokens) == (0, 20)
    assert_only_version_1(frames)


def test_a_target_of_version_1_with_another_tokenizer_is_refused(tiny, twin, frames, tmp_path, caplog):
    with target_of(write_relabelled(tiny, tmp_path / "relabelled"), twin.address):
        eventually(lambda: "the tokenizers differ; upgrade the target" in caplog.text)
    assert {kind.frame_version for kind in frames} == {1}
