"""Levels a call before its rows are placed.

Each rank counts its picks of each expert, and all plan the same table from all ranks' counts. The
transport then gets physical ids, and takes the layer for one with more experts. It knows nothing
else of the copies. Those have signals and buffers of their own, which `lowering.py` describes.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.counts import BAD_ID, COLUMNS, PICKS, Counts, Cut, blocks_for, refuse_bad_id
from overlap.a2a.faults import NO_RECORD
from overlap.a2a.handle import Counting, Handle, Request
from overlap.a2a.memory import fence, on_device
from overlap.a2a.node import Node
from overlap.a2a.ops import Kernels
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Rows
from overlap.a2a.signals import Signal
from overlap.a2a.spares.kernels import SpareKernels
from overlap.a2a.spares.ops import Assignment, Planning, SpareOps, SpareReference
from overlap.a2a.spares.planner import Sizes, is_level
from overlap.a2a.spares.pool import Pool
from overlap.a2a.transport import Hop
from overlap.config import MAX_EXPERTS
from overlap.cuda import FRAME, Cache, Plan, Stream
from overlap.errors import ExchangeError


@dataclass(slots=True)
class _Frame:
    counting: Counting
    assignment: Assignment


@dataclass(slots=True)
class Placement:
    """One call's copies. Its backward pass makes the same again, unless it is `idle`."""

    spares: "Spares"
    sizes: Sizes
    table: Tensor
    #: Until the first pass has ended: its planning's tensors.
    frame: _Frame | None
    #: For a mirror's slowed link: 0, and how many copies cross it.
    crossing: Tensor | None
    least_picks: int
    #: Whether the host has seen that no rank got a copy. All ranks see the same.
    idle: bool = False

    def finish(self, channel: int) -> None:
        """A pass is queued. The first one's host has seen the rows' counts, which follow ours."""
        frame, self.frame = self.frame, None
        if frame is not None and not frame.counting.capacity:
            fence()
            bad_ids = self.spares.node.counts[:, channel, BAD_ID].tolist()
            for rank, bad_id in zip(self.spares.hop.members, bad_ids, strict=True):
                refuse_bad_id(rank, bad_id, frame.counting.cut.experts)
            self.idle = is_level(self.spares.loads(channel, frame.counting.cut), self.least_picks)


class Spares:
    """The spare slots of a `hop`'s ranks, which share a node. Making it is a collective call."""

    def __init__(self, hop: Hop, peers: Peers) -> None:
        self.hop, self.peers, device = hop, peers, hop.device
        self.ops: SpareOps = (
            SpareKernels(hop.ops) if isinstance(hop.ops, Kernels) else SpareReference()
        )
        self.pool = Pool(peers, device, partial(on_device, peers.group, device))
        words = hop.ranks * COLUMNS + MAX_EXPERTS
        self.node = Node(hop.ops, device, peers, hop.counters, self.pool.buffers, words)
        self._plans = Cache[Plan]()

    def begin(self, request: Request) -> tuple[Handle, Request]:
        """`Transport.begin`, for the request that it also returns. It waits for no GPU."""
        hop, (header, rows), asked = self.hop, request[:2], request.levelling
        assert asked is not None and rows.ids is not None
        tokens, forms = zip(*hop.gather(request, (len(rows), asked.form)), strict=True)
        if len(set(forms)) > 1:
            other = hop.members[[form != forms[0] for form in forms].index(True)]
            raise ExchangeError(
                f"spare_experts needs the same kind of experts on every rank, but in {header} "
                f"those of ranks {hop.members[0]} and {other} differ in their sizes, their layout "
                "or in which tensors need a gradient"
            )
        picks = sum(tokens) * header.top_k
        # A copy takes picks of one expert, and only those above its owner's share.
        if min(sum(tokens), picks - picks // hop.ranks) < asked.least_picks:
            return hop.begin(request), request

        sizes = Sizes(hop.ranks, header.experts // hop.ranks, asked.slots)
        frame = self._plan(request, sizes, sum(tokens[: hop.rank]), asked.least_picks)
        physical, table = frame.assignment.physical, frame.assignment.table
        request = request._replace(
            header=header._replace(experts=hop.ranks * (sizes.local + sizes.slots)),
            tokens=Rows(rows.x, physical, rows.weights),
        )
        handle = hop.begin(request)
        handle.ids = physical if handle.ids is None else handle.ids
        table, crossing = self.peers.copies(table, sizes.local)
        handle.placement = Placement(self, sizes, table, frame, crossing, asked.least_picks)
        return handle, request

    def loads(self, channel: int, cut: Cut) -> Counts:
        """Each rank's picks in the channel's last call, before it was levelled."""
        ranks = np.arange(cut.ranks)
        records = (ranks - ranks[:, None] * self.peers.turn) % cut.ranks
        return self.node.counts[ranks[:, None], channel, records * cut.width + PICKS].sum(0)

    def _plan(self, request: Request, sizes: Sizes, first_token: int, least: int) -> _Frame:
        hop, header, ids, channel = self.hop, request.header, request.tokens.ids, request.channel
        assert ids is not None
        self.node.last_pass.follow()
        tokens, top_k = ids.shape
        cut = Cut(top_k, header.experts, hop.ranks, hop.rank, 1, blocks_for(tokens), True)
        counting = Counting(cut, ids, [0, tokens], header.layer, self.node.own_counts[channel])
        if cut.blocks_each > 1:
            counting.allocate_tallies()
        counting.capacity = int(bool(request.capacity_factor) and hop.capturable)
        table = ids.new_empty((3, sizes.ranks, sizes.slots), dtype=torch.int32)
        frame = _Frame(counting, Assignment(ids, tokens, first_token, table, torch.empty_like(ids)))
        self.node.signals.note_pass(channel, header)
        how = Planning(sizes, top_k, least, self.peers.turn)
        key = (cut, how, channel, request.stream, bool(counting.capacity))
        self._plans.get(key, self._lower, *key).run(frame)
        return frame

    def _lower(self, cut: Cut, how: Planning, channel: int, stream: Stream, capacity: bool) -> Plan:
        """Under a capacity no host looks for bad ids, so they fail the rows' exchange."""
        hop, signals, plan = self.hop, self.node.signals, Plan(self.hop.device)
        plan.follow(stream, Stream.of_caller(hop.device))
        ready = signals.handshake(channel, raises=Signal.READY)
        errors = hop.errors if capacity else NO_RECORD
        hop.ops.count(plan, stream, ready, errors, cut, FRAME.counting)
        signals.wait(plan, stream, channel, Signal.READY, 1)
        counted = signals.handshake(channel, awaits=Signal.READY)
        self.ops.plan(plan, stream, counted, how, self.node.counts[:, channel], FRAME.assignment)
        self.ops.assign(plan, stream, how, FRAME.assignment)
        return plan

    def close(self) -> None:
        """Free the slots. The lanes are idle."""
        self.node.close()
