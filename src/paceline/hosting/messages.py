"""What a client and a host tell each other. The host also sends each `StepOutput` as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from paceline.config import DRAFT_FAIRNESS, DRAFT_MAX_REQUESTS, EngineOptions
from paceline.utils.logs import LogFormat

if TYPE_CHECKING:  # An engine's process is started before anything heavy is imported.
    from paceline.engine.input_processor import InputProcessor
    from paceline.engine.request_spec import RequestSpec
    from paceline.spec_decode.remote.keys import KeyPair


class DraftListen(NamedTuple):
    """The values of --draft-listen and of the flags that go with it."""

    address: str
    fairness: int = DRAFT_FAIRNESS
    max_requests: int = DRAFT_MAX_REQUESTS


class FleetLink(NamedTuple):
    """What a replica on Ray needs for drafting. A drafted one learns its drafters' addresses from `UseDrafters`."""

    keys: KeyPair
    is_drafted: bool


class Load(NamedTuple):
    """The first message to an engine's process. It answers with `Ready`, or with the error that stopped it."""

    model: str
    options: EngineOptions
    log_format: LogFormat = "text"
    draft_listen: DraftListen | None = None
    fleet: FleetLink | None = None
    gpus: tuple[int, ...] = ()  # the only ones that it may use, as indices among the visible ones
    num_sharing: int | None = None  # If it is loaded on demand, the most models that may be in memory at once.


class SendLoadAgain(NamedTuple):
    """The model is for embedding or reranking, so its process starts anew. It will answer with `EncoderReady`."""


class NeedsRoom(NamedTuple):
    """A model that is loaded on demand sends this before it reads its weights, and waits for `Room`."""

    is_short: bool  # whether the last `Room` left it too little memory, so that another model must go


class Room(NamedTuple):
    promised_bytes: int  # what the loaded models may yet take of the host's free memory
    has_neighbours: bool


class Ready(NamedTuple):
    """All that a server needs of a model but its engine."""

    input_processor: InputProcessor
    description: str  # the line that is printed at start
    draft_address: str | None = None  # at which the engine drafts for others
    peak_bytes: int = 0  # the most host memory that a model which is loaded on demand will come to hold


class Add(NamedTuple):
    specs: Sequence[RequestSpec]  # of one caller


class Remove(NamedTuple):
    request_ids: Sequence[int]


class UseDrafters(NamedTuple):
    addresses: Sequence[str]


class AskForStats(NamedTuple):
    """The host answers each with `EngineStats`, even in the middle of a step."""


class Reading(NamedTuple):
    """The value of one of the engine's metrics. With a `label`, there is a value for each value of that label."""

    kind: Literal["counter", "gauge"]
    name: str
    description: str
    values: float | Mapping[str, float]
    label: str | None = None


class EngineStats(NamedTuple):
    readings: Sequence[Reading] = ()
    # The rest are fields of the page's state.
    kv_usage: float = 0.0
    speedup: float = 1.0
    drafters: Sequence[Mapping[str, str | int | None]] = ()
    rounds: Sequence[Mapping[str, Any]] | None = None  # the latest ones of remote drafting


class NotAdded(NamedTuple):
    """These requests could not be made from their specs. The host has logged why, and goes on."""

    request_ids: Sequence[int]


class Failed(NamedTuple):
    """The engine can serve no more."""

    reason: str = "the engine has failed; see the server's log"  # for the clients
    last_words: str = "the engine has failed, and the log above says why"  # for the command to end with
