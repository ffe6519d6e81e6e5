"""Converts rounds to and from version 1 of the protocol, for a target or a drafter that knows no other."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple

from paceline.backends.segments import ROOT
from paceline.spec_decode.remote import wire
from paceline.spec_decode.tree import Node, TreeBatch

_NUM_TERMS = len(wire.RoundTerms.__struct_fields__)


def old_request(request: wire.ArrayRequest, vocab_size: int) -> wire.RoundRequest:
    trees = wire.unpack_trees(request.trees, len(request.request_ids), vocab_size)
    columns = request.request_ids, request.starts, request.tokens, request.max_depths, request.weights
    items = list(map(wire.RoundItem, *columns, map(trees.nodes, range(len(trees)))))
    return wire.RoundRequest(*astuple(request)[:_NUM_TERMS], wire.unpack_costs(request.row_costs).tolist(), items)  # type: ignore[call-arg]


def new_request(request: wire.RoundRequest, vocab_size: int) -> wire.ArrayRequest:
    *columns, nodes = map(list, zip(*map(astuple, request.items), strict=True))
    trees = wire.pack_trees(_checked(nodes, vocab_size))
    return wire.ArrayRequest(
        *astuple(request)[:_NUM_TERMS], wire.pack_costs(np.array(request.row_costs)), *columns, trees
    )  # type: ignore[call-arg]


def old_reply(reply: wire.ArrayReply, verifying: TreeBatch | None, vocab_size: int) -> wire.RoundReply:
    """`verifying` has the nodes that the trees begin with if they are pre-drafts, which are split by their outcomes."""
    trees = wire.unpack_trees(reply.trees, len(reply.request_ids), vocab_size)
    drafts = dict.fromkeys(reply.prefilling, wire.RequestDrafts(True, {}))
    for row, request_id in enumerate(reply.request_ids):
        nodes = trees.nodes(row)
        by_outcome: dict[tuple[int, ...], list[Node]] = {(): nodes}
        if verifying is not None:
            by_outcome = _by_outcome(nodes, trees.path_tokens(row), set(verifying.path_tokens(row)))
        encoded = {outcome: wire.encode_nodes(subtree) for outcome, subtree in by_outcome.items() if subtree}
        drafts[request_id] = wire.RequestDrafts(False, encoded)
    return wire.RoundReply(reply.round, reply.seconds, drafts)


def drafts_after(
    reply: wire.RoundReply, request_ids: Sequence[int], outcomes: Sequence[Sequence[int]], vocab_size: int
) -> TreeBatch:
    """Returns each request's draft for the tokens that it has committed since the round request."""
    trees = []
    for request_id, outcome in zip(request_ids, outcomes, strict=True):
        encoded = drafts.by_outcome.get(tuple(outcome)) if (drafts := reply.drafts.get(request_id)) else None
        trees.append([] if encoded is None else wire.decode_nodes(encoded))
    return _checked(trees, vocab_size)


def _checked(trees: Sequence[list[Node]], vocab_size: int) -> TreeBatch:
    try:
        return wire.checked_trees(TreeBatch.of(trees), vocab_size)
    except OverflowError as error:
        raise wire.WireError("a draft is not a valid token tree") from error


def _by_outcome(
    nodes: Sequence[Node], paths: Sequence[tuple[int, ...]], verified: set[tuple[int, ...]]
) -> dict[tuple[int, ...], list[Node]]:
    subtrees: dict[tuple[int, ...], list[Node]] = {}
    places: dict[
        int, tuple[list[Node], int]
    ] = {}  # for each node that is not verified, its subtree and its index there
    for index, (node, path) in enumerate(zip(nodes, paths, strict=False)):
        if node.parent in places:
            subtree, parent = places[node.parent]
            places[index] = subtree, len(subtree)
            subtree.append(node._replace(parent=parent))
        elif path not in verified:
            places[index] = subtrees.setdefault(path, []), ROOT
    return subtrees
