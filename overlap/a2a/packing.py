"""Our pack and sum kernels as single launches, for hops whose rows something else carries."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from overlap.a2a.counters import Counters
from overlap.a2a.handle import Handle
from overlap.a2a.ops import NO_HANDSHAKE, Handshake, Ops, Transfer
from overlap.a2a.rows import Buffers, Rows
from overlap.a2a.transport import Transport
from overlap.cuda import FRAME, Cache, Plan, Stream
from overlap.distributed import Health


class _Piece(NamedTuple):
    """The frame of a kernel that packs `rows` to the `places`, or sums them from there."""

    handle: Handle
    rows: Rows
    places: Buffers


class Packing(Transport):
    """A piece's rows lie in this rank's own memory, at a place for each rank."""

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        health: Health,
        members: Sequence[int],
        rank: int,
        counters: Counters,
    ) -> None:
        super().__init__(ops, device, health, members, rank, counters)
        self._progress = torch.zeros((2, 4), dtype=torch.int32, device=device)
        self._planning = Handshake(progress=self._progress[0])
        #: An aborted transfer leaves anything behind. A kernel with this handshake poisons it.
        self._guard = Handshake(failed=health.flag, progress=self._progress[1], ranks=1)
        self._plans = Cache[Plan]()

    def _run(self, frame: Any, lower: Callable[..., Plan], *arguments: Any) -> None:
        """Replay what `lower` makes of the `arguments`. The chunks fix the length of `bounds`."""
        self._plans.get((lower.__name__, arguments), lower, *arguments).run(frame)

    def _lower_pack(self, job: Transfer, piece: int, stream: Stream, chunks: int) -> Plan:
        plan = Plan(self.device)
        self.ops.dispatch(
            plan, stream, NO_HANDSHAKE, job, FRAME.rows, FRAME.handle, piece, FRAME.places
        )
        return plan

    def _lower_sum(self, job: Transfer, piece: int, stream: Stream, chunks: int) -> Plan:
        plan = Plan(self.device)
        self.ops.combine(
            plan, stream, self._guard, job, FRAME.rows, FRAME.handle, piece, FRAME.places
        )
        return plan

    def _pack(
        self, handle: Handle, job: Transfer, piece: int, rows: Rows, to: list[Rows], stream: Stream
    ) -> None:
        frame = _Piece(handle, rows, Buffers.of(to))
        self._run(frame, self._lower_pack, job, piece, stream, handle.chunks)

    def _sum(
        self, handle: Handle, job: Transfer, piece: int, sums: Rows, of: list[Rows], stream: Stream
    ) -> None:
        frame = _Piece(handle, sums, Buffers.of(of))
        self._run(frame, self._lower_sum, job, piece, stream, handle.chunks)
