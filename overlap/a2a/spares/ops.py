"""The four operations of spare experts, and their reference in plain PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counts import COLUMNS
from overlap.a2a.ops import Handshake
from overlap.a2a.ops.reference import acquire, adding
from overlap.a2a.rows import Blocks
from overlap.a2a.spares import planner
from overlap.a2a.spares.planner import Sizes
from overlap.cuda import Plan, Stream


@dataclass(slots=True)
class Assignment:
    """What one call's planning reads and writes."""

    ids: Tensor
    tokens: int
    #: The tokens of the ranks below this one.
    first_token: int
    table: Tensor
    physical: Tensor


class Planning(NamedTuple):
    """How a table is made. Lowering may know no more."""

    sizes: Sizes
    top_k: int
    least: int
    #: A source's first record is for the rank `source * turn`.
    turn: int


class Part(NamedTuple):
    """One tensor of the experts, as it lies in a pool."""

    dtype: torch.dtype
    #: Of one expert.
    bytes: int
    #: Where the first slot's starts.
    offset: int


@dataclass(slots=True)
class Lent:
    """Some tensors of a rank's own experts, each contiguous, and every rank's pool for them."""

    tensors: list[Tensor]
    addresses: list[int]
    pools: Blocks


class Move(NamedTuple):
    """One launch's share of a `Lent`: its tensor `number`."""

    sizes: Sizes
    rank: int
    number: int
    part: Part
    #: As in a `Transfer`.
    in_flight: int


class SpareOps(Protocol):
    """Each method adds one operation to a plan. An argument of type `Any` may be a `Ref`."""

    def plan(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        how: Planning,
        counts: np.ndarray,
        assignment: Any,
    ) -> None:
        """Fill the table, from every rank's records of one piece, with each expert's picks."""

    def assign(self, plan: Plan, stream: Stream, how: Planning, assignment: Any) -> None:
        """Fill the physical ids."""

    def lend(
        self, plan: Plan, stream: Stream, handshake: Handshake, job: Move, table: Any, lent: Any
    ) -> None:
        """Store each of this rank's experts in the slots of its copies."""

    def collect(
        self, plan: Plan, stream: Stream, handshake: Handshake, job: Move, table: Any, lent: Any
    ) -> None:
        """Add up, in rank order, each of this rank's experts and what its copies' slots hold."""


def _plan(handshake: Handshake, how: Planning, counts: np.ndarray, assignment: Assignment) -> None:
    (ranks, local, _), healthy = how.sizes, acquire(handshake)
    records = counts[:, : ranks * (COLUMNS + local)].reshape(ranks, ranks, -1)[..., COLUMNS:]
    picks = np.sum([np.roll(one, source * how.turn, 0) for source, one in enumerate(records)], 0)
    table = planner.plan((picks.flatten() * healthy).tolist(), how.sizes, how.least)
    assignment.table.copy_(torch.from_numpy(table))


def _assign(how: Planning, one: Assignment) -> None:
    one.physical.copy_(planner.assign(one.ids, one.table, how.sizes, one.first_token))


def _each_lent(job: Move, table: Tensor, lent: Lent) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
    """The bytes of each of this rank's experts that has copies, and by rank those of the copies."""
    (_, local, _), (_, size, offset) = job.sizes, job.part
    slots = table[0].tolist()
    for own, tensor in enumerate(lent.tensors[job.number]):
        expert = job.rank * local + own
        if copies := {
            rank: lent.pools.owners[rank][offset + held.index(expert) * size :][:size]
            for rank, held in enumerate(slots)
            if expert in held
        }:
            yield tensor.detach().view(-1).view(torch.uint8), copies


def _lend(handshake: Handshake, job: Move, table: Tensor, lent: Lent) -> None:
    for own, copies in _each_lent(job, table, lent) if acquire(handshake) else ():
        for copy in copies.values():
            copy.copy_(own)


def _collect(handshake: Handshake, job: Move, table: Tensor, lent: Lent) -> None:
    if not acquire(handshake):
        lent.tensors[job.number].fill_(torch.nan)
        return
    dtype = job.part.dtype
    for own, copies in _each_lent(job, table, lent):
        total = torch.zeros_like(own.view(dtype), dtype=torch.promote_types(dtype, torch.float32))
        for _, part in sorted({job.rank: own, **copies}.items()):
            total += part.view(dtype)
        own.view(dtype).copy_(total)


class SpareReference:
    """Implements `SpareOps`, for ranks on a CPU."""

    plan, assign = adding(_plan), adding(_assign)
    lend, collect = adding(_lend), adding(_collect)
