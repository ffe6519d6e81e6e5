"""The messages of remote drafting. A frame is one byte that holds a version of the protocol, followed by msgpack.

The byte is that of the version which introduced the message. Each side names the latest version that it knows in the
handshake, which every version can read. So a peer that is too old is told so.

Neither side trusts the other, so the decoders enforce the bounds in the annotations and raise `WireError`.
"""

import zlib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.segments import Floats
from paceline.config import MAX_DRAFT_TOKENS, MAX_FANOUT
from paceline.loader.fingerprint import Fingerprint
from paceline.spec_decode.translation import TokenizerData

VERSION = 2
MAX_MESSAGE_BYTES = 8 * 2**20
MAX_TOKENIZER_BYTES = 64 * 2**20  # Once it is decompressed.
MAX_TOKENIZER_IDS = 2**20
MAX_TEXT_TOKENS = 2**20
MAX_REQUESTS = 1024  # In one round request.
MAX_NODES = 4 * MAX_DRAFT_TOKENS  # In one tree.
MAX_ROW_COSTS = MAX_DRAFT_TOKENS * MAX_REQUESTS + 1
_MAX_AMOUNT = 1e9

Count = Annotated[int, Meta(ge=0, le=2**53)]
Token = Annotated[int, Meta(ge=0, lt=2**31)]
Amount = Annotated[float, Meta(ge=0, le=_MAX_AMOUNT)]
Tokens = Annotated[list[Token], Meta(max_length=MAX_TEXT_TOKENS)]
Text = Annotated[str, Meta(max_length=1000)]

RequestIds = Annotated[list[Count], Meta(max_length=MAX_REQUESTS)]

_Decoded = TypeVar("_Decoded")
_TREE_DTYPES = "<i4", "<i2", "u1", "<f4"  # of `TreeBatch.arrays`


class WireError(Exception):
    """The other side broke the protocol."""


class Record(msgspec.Struct, array_like=True, frozen=True):
    """Travels as an array of its fields. So their order belongs to the protocol, and their names do not."""


class Message(Record, frozen=True):
    """The body of a frame: an array of the message's tag and then its fields, in order.

    Each subclass states its tag as a string. The tags belong to the protocol, so they stay when a class is renamed.
    """

    frame_version: ClassVar[int] = 1


class Hello(Message, tag="Hello", frozen=True):
    """The target's first message on a connection. The drafter answers `Welcome`, `Refusal` or `AskTokenizer`."""

    fingerprint: Fingerprint  # The tokenizer's.
    vocab_size: Annotated[int, Meta(ge=1, lt=2**31)]  # The size of the target's embedding, which may be padded.
    version: Count = 1  # Version 1 had no such field.


class AskTokenizer(Message, tag="AskTokenizer", frozen=True):
    """The drafter has another tokenizer, and needs the target's in order to translate."""

    frame_version: ClassVar[int] = 2


class TokenizerMessage(Message, tag="Tokenizer", frozen=True):
    """Answers `AskTokenizer`, and is answered by `Welcome` or `Refusal`. The fields are those of `TokenizerData`."""

    frame_version: ClassVar[int] = 2

    compressed_json: bytes  # by zlib
    num_ids: Annotated[int, Meta(ge=1, le=MAX_TOKENIZER_IDS)]
    vocab_size: Annotated[int, Meta(ge=1, lt=2**31)]
    end_tokens: Tokens
    special_tokens: Tokens
    chat_frames: Annotated[dict[tuple[Text, Text], Annotated[bytes, Meta(max_length=2**16)]], Meta(max_length=16)]


class SamplingSettings(Record, frozen=True):
    """Lets the drafter sample exactly as the target will, so that no probabilities need to be sent."""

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


class OpenSession(Message, tag="Open", frozen=True):
    """Gives the drafter a request's whole text, replacing what it holds of it. Later messages send only new tokens."""

    request_id: Count
    prompt: Annotated[Tokens, Meta(min_length=1)]
    output: Tokens  # The tokens generated so far.
    sampling: SamplingSettings
    context_ratio: Annotated[float, Meta(gt=0, le=1)] | None  # With None, the drafter chooses.
    overlap_seconds: Amount  # How long this request's drafting can overlap the target's pass in each round.
    salt_digest: Annotated[bytes, Meta(max_length=32)] = b""  # Of the request's cache salt.


class RoundTerms(Message, tag="Terms", frozen=True):
    """The fields of a round request that the drafter plans by.

    A round request asks for pre-drafts or repairs for a batch. It cancels the target's previous round request.
    """

    round: Count  # A serial number, which the reply repeats.
    is_predraft: bool  # If not, it asks for repairs, and the target is waiting.
    seconds: Amount  # The time until the reply is needed.
    fanout: Annotated[int, Meta(ge=0, le=MAX_FANOUT)]  # The most outcomes to pre-draft for, for each request.
    # These two and `row_costs` are the fields of `Budget`, scaled to this drafter's share of the batch.
    max_tokens_per_request: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
    tokens_per_second: Amount

    @property
    def cost_of_time(self) -> float:
        """The tokens that a second of drafting costs. The target does not wait for pre-drafts."""
        return 0.0 if self.is_predraft else self.tokens_per_second


class PackedTrees(Record, frozen=True):
    """The arrays of a `TreeBatch`, row after row, as little-endian int32, int16, uint8 and float32."""

    width: Annotated[int, Meta(ge=0, le=MAX_NODES)]
    tokens: bytes
    parents: bytes
    sources: bytes
    confidences: bytes


class ArrayRequest(RoundTerms, tag="Round", frozen=True):
    """A round request. Each list has an entry for each request."""

    frame_version: ClassVar[int] = 2

    row_costs: bytes  # little-endian float32
    request_ids: Annotated[RequestIds, Meta(min_length=1)]
    starts: list[Count]  # How many of the request's tokens the drafter should already have.
    tokens: list[Tokens]  # The tokens that were committed after those.
    max_depths: list[Count]
    weights: list[Amount]  # See `Budget.weights`.
    trees: PackedTrees  # For pre-drafts, the drafts that are being verified. For a repair, hints.


class CloseSession(Message, tag="Close", frozen=True):
    request_id: Count


class Welcome(Message, tag="Welcome", frozen=True):
    model: Text
    load: Count  # How many requests the drafter serves for other targets and for its local users.
    version: Count = 1  # The one that both sides will speak.


class Refusal(Message, tag="Refusal", frozen=True):
    """The drafter has rejected a handshake or a bad message, and has dropped all of this target's sessions."""

    reason: Text


class Status(Message, tag="Status", frozen=True):
    """The drafter's heartbeat, which it sends every second."""

    load: Count  # As in `Welcome`.


class Declined(Message, tag="Declined", frozen=True):
    """The drafter holds no session for this request. The target may open one again."""

    request_id: Count
    reason: Literal["overloaded", "unknown"]


class ArrayReply(Message, tag="Trees", frozen=True):
    """Answers an `ArrayRequest`. A later reply for the same round replaces an earlier one.

    A tree continues the text that the round request gave. So a tree of pre-drafts begins with the nodes that were being
    verified, and the target takes the subtree under the tokens that it has committed since.
    """

    frame_version: ClassVar[int] = 2

    round: Count
    seconds: Amount  # The time since the drafter received the round request.
    prefilling: RequestIds  # The drafter is still in these requests' prefill, so the target should not wait for them.
    request_ids: RequestIds  # The others, which each have a row of `trees`.
    trees: PackedTrees


ToDrafter = Hello | TokenizerMessage | OpenSession | ArrayRequest | CloseSession
ToTarget = AskTokenizer | Welcome | Refusal | Status | Declined | ArrayReply

# Times and costs come from the policy's arrays, and msgspec cannot encode numpy scalars by itself.
_ENCODER = msgspec.msgpack.Encoder(enc_hook=np.generic.item)
_TO_DRAFTER: msgspec.msgpack.Decoder[ToDrafter] = msgspec.msgpack.Decoder(ToDrafter)
_TO_TARGET: msgspec.msgpack.Decoder[ToTarget] = msgspec.msgpack.Decoder(ToTarget)


def encode(message: Message) -> bytes:
    return bytes([message.frame_version]) + _ENCODER.encode(message)


def decode_for_drafter(frame: bytes) -> ToDrafter:
    return _decode(_TO_DRAFTER, _body(frame))


def decode_for_target(frame: bytes) -> ToTarget:
    return _decode(_TO_TARGET, _body(frame))


def check_version(version: int, peer: str) -> None:
    """`peer` is "target" or "drafter". One that knows a later version speaks ours."""
    if version < VERSION:
        raise WireError(
            f"the {peer} speaks version {version} of the drafting protocol, and version {VERSION} is needed; "
            f"upgrade Paceline on the {peer}"
        )


def within_limit(trees: TreeBatch) -> TreeBatch:
    """Keeps the first MAX_NODES nodes of each tree."""
    return trees.pruned(trees.is_node & (trees.is_node.cumsum(1) <= MAX_NODES)) if trees.width > MAX_NODES else trees


def pack_trees(trees: TreeBatch) -> PackedTrees:
    arrays = zip(trees.arrays, _TREE_DTYPES, strict=True)
    return PackedTrees(trees.width, *[array.astype(dtype).tobytes() for array, dtype in arrays])


def unpack_trees(packed: PackedTrees, num_requests: int, vocab_size: int) -> TreeBatch:
    """Checks the arrays as a whole, so that the result is safe to give to a kernel."""
    arrays: list[Any] = []
    parts = packed.tokens, packed.parents, packed.sources, packed.confidences
    for part, dtype, wide_dtype in zip(parts, _TREE_DTYPES, (np.int64, np.int64, np.int64, np.float64), strict=True):
        if len(part) != num_requests * packed.width * np.dtype(dtype).itemsize:
            raise WireError(
                f"an array of {len(part):,} bytes does not hold {num_requests} trees of {packed.width} nodes"
            )
        with np.errstate(invalid="ignore"):  # a signalling NaN is refused below, like any other
            arrays.append(np.frombuffer(part, dtype).astype(wide_dtype).reshape(num_requests, packed.width))
    if not (trees := TreeBatch(*arrays)).is_valid(vocab_size):
        raise WireError("a draft is not a valid token tree")
    return trees


def pack_costs(costs: Floats) -> bytes:
    return costs[:MAX_ROW_COSTS].clip(0, _MAX_AMOUNT).astype("<f4").tobytes()


def unpack_costs(packed: bytes) -> Floats:
    if len(packed) % 4 or not 0 < len(packed) // 4 <= MAX_ROW_COSTS:
        raise WireError(f"the row costs have {len(packed):,} bytes")
    costs = np.frombuffer(packed, "<f4")
    if not 0 <= costs.min() <= costs.max() <= _MAX_AMOUNT:
        raise WireError("a row cost is out of range")
    return costs.astype(np.float64)


def pack_tokenizer(data: TokenizerData) -> TokenizerMessage:
    ends, specials = list(data.end_tokens), list(data.special_tokens)
    compressed = zlib.compress(data.json.encode())
    return TokenizerMessage(compressed, data.num_ids, data.vocab_size, ends, specials, data.chat_frames)


def unpack_tokenizer(message: TokenizerMessage) -> TokenizerData:
    decompressor = zlib.decompressobj()
    try:
        text = decompressor.decompress(message.compressed_json, MAX_TOKENIZER_BYTES)
        if not decompressor.eof:
            raise WireError(f"the tokenizer is cut short, or has more than {MAX_TOKENIZER_BYTES:,} bytes")
        return TokenizerData(text.decode(), *msgspec.structs.astuple(message)[1:])
    except (zlib.error, UnicodeDecodeError) as error:
        raise WireError(f"the tokenizer is damaged ({error})") from error


def check_tokens(tokens: Iterable[int], vocab_size: int) -> None:
    """Checks the upper bound of the token ids. The decoder has checked that none is negative."""
    if max(tokens, default=0) >= vocab_size:
        raise WireError("a token id is out of range")


def _body(frame: bytes) -> memoryview:
    if not 0 < len(frame) <= MAX_MESSAGE_BYTES:
        raise WireError(f"a message has {len(frame):,} bytes")
    if not 1 <= frame[0] <= VERSION:
        raise WireError(f"a message has version {frame[0]} of the protocol, and this release speaks {VERSION}")
    return memoryview(frame)[1:]


def _decode(decoder: msgspec.msgpack.Decoder[_Decoded], body: memoryview) -> _Decoded:
    try:
        return decoder.decode(body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"a message is malformed ({str(error)[:200]!r})") from error
