"""Our kernels move the rows, through memory that the ranks of a node share.

Each rank has an inbox, which the others push a dispatch into, and an outbox, which they pull a
combine from. Both are laid out like the rows that the rank receives in a call, so no chunk waits
for another. A pass begins once every rank has released the last pass of its kind.

With `peer` the boxes are GPU memory, which the compute lane reads and writes itself. With `host`
they are pinned host memory, and the comm lane carries the rows across the link a second time.
"""

import time
import zlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from overlap.a2a.capacity import Capacity, fixed_plan
from overlap.a2a.control import Control, Flag
from overlap.a2a.counters import Counters
from overlap.a2a.memory import DeviceMemory, HostMemory, SharedMemory
from overlap.a2a.ops import OPEN, READS_PER_WRITE, Gate, Ops, Placing
from overlap.a2a.plan import HEADER, Counts, Plan, report_width
from overlap.a2a.rows import Format, Rows
from overlap.a2a.shared_passes import EarlySend, SharedCombine, SharedDispatch
from overlap.a2a.tag import Tag
from overlap.a2a.throttle import Throttle
from overlap.a2a.transport import Combine, Dispatch, Hop, Request
from overlap.a2a.watchdog import Watchdog
from overlap.cuda import Stream, capturing
from overlap.distributed.group import Group
from overlap.errors import DeviceError, InputError
from overlap.sm_partition import Lanes

#: What keeps PCIe 5 x16 busy. More would queue up and slow the GEMMs.
HOST_BYTES_IN_FLIGHT = 42 * 1024
_HOST_PIECES = 16
_FIRST_BOX_BYTES = 2**20
_HEADROOM = 1.25
_CLOSING_SECONDS = 2.0
#: A box goes by the flag that releases it.
_INBOX, _OUTBOX = Flag.COLLECTED, Flag.PULLED


def box_bytes(row: Format, rows: int) -> int:
    """The size of the inbox, and of the outbox, after a call with this many rows made them grow."""
    return -(-int(row.buffer_bytes(rows) * _HEADROOM) // _FIRST_BOX_BYTES) * _FIRST_BOX_BYTES


class SharedTransport(Hop):
    """`peer` or `host`. With `mirror`, this rank plays that many."""

    def __init__(
        self,
        name: str,
        ops: Ops,
        device: torch.device,
        group: Group,
        counters: Counters,
        mirror: int | None = None,
        bytes_in_flight: int | None = None,
        link_gb_s: float | None = None,
        plans_ahead: bool = False,
    ) -> None:
        super().__init__(ops, device, group, counters, mirror)
        self.name, self._group, self.plans_ahead = name, group, plans_ahead
        self.staged = name == "host"
        self._on_device = device.type == "cuda" and not self.staged
        self.pieces = _HOST_PIECES if self.staged else 1
        default = HOST_BYTES_IN_FLIGHT if self.staged else 0
        self.writes_in_flight = default if bytes_in_flight is None else bytes_in_flight
        self.reads_in_flight = READS_PER_WRITE * self.writes_in_flight
        self.outward, self.inward = Throttle(link_gb_s, device), Throttle(link_gb_s, device)
        self._memory: dict[Flag, SharedMemory] = {}
        #: Boxes that have been outgrown, but that a graph may still use.
        self._retired: list[SharedMemory] = []
        self._early: EarlySend | None = None
        self._views: dict[tuple[Flag, Format], list[Rows]] = {}

        self.control = Control(group, device, self.ranks, counters, relative=plans_ahead)
        self._watchdog = Watchdog(self.control, group)
        try:
            for box in (_INBOX, _OUTBOX):
                self._allocate(box, _FIRST_BOX_BYTES)
            self._verify()
        except BaseException:
            self.close()
            raise

    def sending_stream(self, lanes: Lanes) -> Stream:
        """Sending shares the comm lane with receiving only if rows stop half way."""
        return lanes.send if self.staged else lanes.comm

    # The boxes outlive a call, and inference tensors could not be written in a training step.
    @torch.inference_mode(False)
    def _allocate(self, box: Flag, size: int) -> None:
        kind = DeviceMemory if self._on_device else HostMemory
        self._memory[box] = kind(self._group, self.device, size)

    @torch.inference_mode(False)
    def _boxes(self, box: Flag, row: Format) -> list[Rows]:
        if (box, row) not in self._views:
            views = [row.view(block) for block in self._memory[box].blocks]
            self._views[box, row] = views * (self.ranks // len(views))
        return self._views[box, row]

    def _verify(self) -> None:
        """Have every rank write to every inbox, then read all of them.

        Some machines report peer access and then lose the data.
        """
        size, row = self._group.size, Format(torch.float32, 256, 1)
        inboxes, stream = self._boxes(_INBOX, row)[:size], Stream.current(self.device)
        payloads = torch.arange(1, size * size * 256 + 1, dtype=row.dtype, device=self.device)
        payloads = payloads.view(size, size, 256)  # [owner, writer]
        mine = slice(self.rank, self.rank + 1)

        def write() -> None:
            for inbox, payload in zip(inboxes, payloads, strict=True):
                self.ops.copy(stream, OPEN, Rows(payload[mine]), inbox[mine])
            stream.synchronize()

        def read() -> None:
            for owner, inbox in enumerate(inboxes):
                seen = row.empty(size, self.device)
                self.ops.copy(stream, OPEN, inbox[:size], seen)
                if not torch.equal(seen.x, payloads[owner]):
                    whose = self.members[owner]
                    raise DeviceError(f"the test payload in rank {whose}'s buffer is corrupt")

        self._group.attempt(write, "write to the other ranks")
        self._group.attempt(read, "read from the other ranks")

    def _begin(self, box: Flag, plan: Plan, row: Format, tag: Tag) -> list[Rows]:
        """Announce a pass and make room for it. All ranks come to the same decision.

        Each box grows by itself, since another micro-batch may be using the other.
        """
        self.control.announce(tag)
        self.raise_if_failed()
        if row.buffer_bytes(plan.most_rows) > len(self._memory[box].blocks[0]):
            self._grow(box, plan, row, tag)
        return self._boxes(box, row)

    def _grow(self, box: Flag, plan: Plan, row: Format, tag: Tag) -> None:
        if capturing(self.device):
            raise InputError("buffers cannot grow in a graph: run the step once before its capture")
        self._drop_early()
        self._drain(box)
        self.raise_if_failed()
        self._views.clear()
        if self.control.captured:
            self._retired.append(self._memory.pop(box))
        else:
            self._group.attempt(self._memory[box].unmap, "give up its buffers")
            self._memory.pop(box).free()
        try:
            self._allocate(box, box_bytes(row, plan.most_rows))
        except DeviceError as error:
            raise DeviceError(
                f"{tag} brings one rank {plan.most_rows} rows of {row.bytes} bytes, and the "
                f"buffers for them do not fit: {error}. Use fewer tokens a call"
            ) from error

    def _drain(self, box: Flag) -> None:
        """Wait until every rank has released the box."""
        if self.plans_ahead and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.control.poll_last(box)

    def _plan_ahead(self, request: Request, factor: float) -> Plan:
        control, tag, stream = self.control, request.tag, request.stream
        control.announce(tag)
        tokens, wishes = control.share_sizes(tag, len(request.tokens), request.chunks)
        self.raise_if_failed()
        top_k, chunks = request.row.top_k, max(wishes)
        request = replace(request, chunks=chunks, most_chunks=None)
        capacity = Capacity.of(factor, tokens * (self.ranks // len(tokens)), top_k, chunks)
        routes, bounds = self.cut(request, max(tokens))
        pieces = len(bounds) - 1
        signature = zlib.crc32(np.array([*tag, *tokens, chunks]).tobytes()) | 1
        layout, gate = self.empty_layout(pieces), control.gate(tag, Flag.PLANNED, None, signature)
        reports = control.reports(gate.round, pieces, report_width(self.ranks, tag.experts))
        self.ops.plan(stream, gate, request.ids, routes, reports[self.rank], bounds, self.ranks)
        control.wait(stream, Flag.PLANNED, gate.round, Flag.PLANNED)
        placing = Placing(capacity, chunks, self.rank, tag.layer)
        self.ops.lay_out(
            stream,
            control.entrance(Flag.PLANNED, signature),
            control.alarm,
            reports,
            placing,
            layout,
        )
        if request.meanwhile is not None:
            request.meanwhile()
        return fixed_plan(
            routes, layout, bounds, capacity,
            chunks=chunks, top_k=top_k, experts_per_rank=tag.experts // self.ranks,
        )  # fmt: skip

    def plan(self, request: Request) -> Plan:
        if self.plans_ahead and request.capacity_factor:
            return self._plan_ahead(request, request.capacity_factor)
        routes, bounds = self.cut(request)
        stream, width = request.stream, report_width(self.ranks, request.tag.experts)
        gate, reports = self._begin_plan(request.tag, len(bounds) - 1, width)
        self.ops.plan(stream, gate, request.ids, routes, reports[self.rank], bounds, self.ranks)
        planned = stream.record()
        if request.meanwhile is not None:
            request.meanwhile()
        elif request.lanes is not None and not self.plans_ahead:
            # The link gets the first piece while the host reads the counts and queues the rest.
            counts = reports[:, 0, HEADER : HEADER + self.ranks]
            inboxes = self._boxes(_INBOX, request.row)
            self._early = EarlySend(self, request, routes[: bounds[1]], planned, counts, inboxes)
        if planned is not None:
            planned.synchronize()
        try:
            everyones = self._end_plan(reports)
            return self.lay_out(routes, everyones, request, request.chunks_in(everyones))
        except InputError:
            self._drop_early()
            raise

    def share(self, mine: Tensor, request: Request) -> Counts:
        gate, reports = self._begin_plan(request.tag, *mine.shape)
        reports[self.rank] = mine
        self.control.release(gate)
        return self._end_plan(reports)

    def _begin_plan(self, tag: Tag, pieces: int, width: int) -> tuple[Gate, Tensor]:
        self.control.announce(tag)
        self.raise_if_failed()
        gate = self.control.gate(tag, Flag.PLANNED)
        return gate, self.control.reports(gate.round, pieces, width)

    def _end_plan(self, reports: Tensor) -> Counts:
        self.control.poll_last(Flag.PLANNED)
        self.raise_if_failed()
        return reports.numpy().copy()

    def _drop_early(self) -> None:
        early, self._early = self._early, None
        if early is not None:
            early.drop()

    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        row = Format.of(tokens, plan.top_k)
        inboxes = self._begin(_INBOX, plan, row, tag)
        self.count(plan, row)
        dispatch = SharedDispatch(self, plan, lanes, tokens, tag, inboxes, self._early)
        self._early = None
        return dispatch

    def combine(self, plan: Plan, lanes: Lanes, row: Format, tag: Tag) -> Combine:
        outboxes = self._begin(_OUTBOX, plan, row, tag)
        self.count(plan, row, back=True)
        return SharedCombine(self, plan, lanes, row, tag, outboxes)

    def look(self) -> None:
        self.control.look()

    def close(self) -> None:
        control = self.control
        self._views.clear()
        if control.captured:  # a replay runs on a stream that we do not know
            torch.cuda.synchronize(self.device)
        every = [*self._memory.values(), *self._retired]
        for memory in every:
            memory.unmap()
        control.flags[Flag.CLOSED, self.rank] = 1
        # The driver forbids freeing what another process has mapped. If one is slow to let go, the
        # blocks stay until this process ends.
        if not self._on_device or self._all_have_closed():
            for memory in every:
                memory.free()
        self._watchdog.stop()
        control.close()

    def _all_have_closed(self) -> bool:
        for box in self._memory:
            self.control.poll_last(box)
        closed, deadline = self.control.flags[Flag.CLOSED], time.monotonic() + _CLOSING_SECONDS
        while not closed.all() and time.monotonic() < deadline:
            time.sleep(1e-3)
        return bool(closed.all())
