"""The messages. A frame is one byte, the protocol's version, and then msgpack."""

from typing import Annotated, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw

from paceline.config import MAX_DRAFT_TOKENS, MAX_FANOUT
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.tree import Node, TokenTree

VERSION = 1
MAX_MESSAGE_BYTES = 8 * 2**20
MAX_TEXT_TOKENS = 2**20
MAX_REQUESTS = 1024  # in one order
MAX_NODES = 4 * MAX_DRAFT_TOKENS

Count = Annotated[int, Meta(ge=0, le=2**53)]
Token = Annotated[int, Meta(ge=0, lt=2**31)]
Amount = Annotated[float, Meta(ge=0, le=1e9)]
Tokens = Annotated[list[Token], Meta(max_length=MAX_TEXT_TOKENS)]
Nodes = Annotated[list[Node], Meta(max_length=MAX_NODES)]
Text = Annotated[str, Meta(max_length=1000)]

_Decoded = TypeVar("_Decoded")


class WireError(Exception):
    """A peer broke the protocol."""


class Record(msgspec.Struct, array_like=True, frozen=True):
    pass


class Message(Record, frozen=True):
    """The body of a frame: an array of the message's tag and then its fields, in order.

    Each subclass states its tag as a string. The tags belong to the protocol, so they stay when a class is renamed.
    """


class Hello(Message, tag="Hello", frozen=True):
    fingerprint: Fingerprint
    vocab_size: Annotated[int, Meta(ge=1, lt=2**31)]  # the target's embedding, which may be padded


class Sampling(Record, frozen=True):
    """With these the drafter draws as the target will, so that only token ids need to travel."""

    seed: Annotated[int, Meta(ge=-(2**63))]
    end_tokens: Tokens
    min_tokens: int
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[Token, float] | None


class Open(Message, tag="Open", frozen=True):
    request: Count
    prompt: Annotated[Tokens, Meta(min_length=1)]
    answer: Tokens  # so far
    sampling: Sampling
    context_ratio: Annotated[float, Meta(gt=0, le=1)] | None
    hidden_seconds: Amount  # of drafting that each round would hide


class Item(Record, frozen=True):
    request: Count
    start: Count  # the tokens that the drafter should have, and then those that follow
    tokens: Tokens
    max_depth: Count
    weight: Amount
    nodes: Nodes  # ahead: the draft that is being verified. Otherwise hints


class Order(Message, tag="Order", frozen=True):
    """It takes the place of the target's last one."""

    round: Count
    is_ahead: bool  # or else the target is waiting
    seconds: Amount  # until the reply is needed
    fanout: Annotated[int, Meta(ge=0, le=MAX_FANOUT)]
    max_tokens_each: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
    tokens_per_second: Amount
    row_prices: Annotated[list[Amount], Meta(min_length=1, max_length=MAX_DRAFT_TOKENS * MAX_REQUESTS + 1)]
    items: Annotated[list[Item], Meta(min_length=1, max_length=MAX_REQUESTS)]


class Close(Message, tag="Close", frozen=True):
    request: Count


class Welcome(Message, tag="Welcome", frozen=True):
    model: Text
    load: Count  # requests that the drafter serves for others, its own users included


class Refusal(Message, tag="Refusal", frozen=True):
    reason: Text


class Status(Message, tag="Status", frozen=True):
    load: Count


class Declined(Message, tag="Declined", frozen=True):
    """The drafter holds nothing of this request."""

    request: Count
    reason: Literal["overloaded", "unknown"]


class Draft(Record, frozen=True):
    is_reading: bool  # its prompt, so that waiting is of no use
    # By the tokens that are committed after the order. The target decodes only the one that comes true.
    branches: Annotated[dict[tuple[Token, ...], Raw], Meta(max_length=MAX_FANOUT)]


class Drafts(Message, tag="Drafts", frozen=True):
    """A later reply to the same order takes the place of an earlier one."""

    round: Count
    seconds: Amount  # since the order came
    drafts: Annotated[dict[Count, Draft], Meta(max_length=MAX_REQUESTS)]


ToDrafter = Hello | Open | Order | Close
ToTarget = Welcome | Refusal | Status | Declined | Drafts

# Times and prices come from the policy's arrays, and msgspec knows no numpy scalars.
_ENCODER = msgspec.msgpack.Encoder(enc_hook=np.generic.item)
_TO_DRAFTER: msgspec.msgpack.Decoder[ToDrafter] = msgspec.msgpack.Decoder(ToDrafter)
_TO_TARGET: msgspec.msgpack.Decoder[ToTarget] = msgspec.msgpack.Decoder(ToTarget)
_NODES: msgspec.msgpack.Decoder[list[Node]] = msgspec.msgpack.Decoder(Nodes)


def encode(message: Message) -> bytes:
    return bytes([VERSION]) + _ENCODER.encode(message)


def decode_for_drafter(frame: bytes) -> ToDrafter:
    return _decode(_TO_DRAFTER, _body(frame))


def decode_for_target(frame: bytes) -> ToTarget:
    return _decode(_TO_TARGET, _body(frame))


def encode_tree(tree: TokenTree) -> Raw:
    return Raw(_ENCODER.encode(tree.nodes))


def decode_tree(raw: Raw, vocab_size: int) -> TokenTree:
    return checked_tree(_decode(_NODES, raw), vocab_size)


def checked_tree(nodes: list[Node], vocab_size: int) -> TokenTree:
    if not (tree := TokenTree(nodes)).is_valid(vocab_size):
        raise WireError("a draft is not a valid token tree")
    return tree


def check_tokens(tokens: list[int], vocab_size: int) -> None:
    if max(tokens, default=0) >= vocab_size:
        raise WireError("a token id is out of range")


def _body(frame: bytes) -> memoryview:
    if not 0 < len(frame) <= MAX_MESSAGE_BYTES:
        raise WireError(f"a message has {len(frame):,} bytes")
    if frame[0] != VERSION:
        raise WireError(f"protocol version {frame[0]} met version {VERSION}; run the same release on both sides")
    return memoryview(frame)[1:]


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], body: memoryview | Raw) -> _Decoded:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"a message is malformed ({str(error)[:200]!r})") from error
