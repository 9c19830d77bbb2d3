"""Times the link inside a node. All its ranks do so together."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch

from overlap.a2a.link import FAST, Rates
from overlap.a2a.memory import SharedMemory
from overlap.a2a.ops import NO_HANDSHAKE, READS_PER_WRITE, Transfer
from overlap.a2a.ops.kernels import BULK_SLICE_BYTES
from overlap.a2a.rows import Buffers, Format, Rows
from overlap.a2a.runs import Run
from overlap.a2a.shared import SharedTransport
from overlap.cuda import Plan, Stream

_ROW = Format(torch.bfloat16, 4096, 1)
#: What each direction moves at once, through host memory and between GPUs.
_STAGED_ROWS, _DIRECT_ROWS = 2048, 8192
#: A slow link is full with what it carries in this many nanoseconds, in whole slices of a row.
_LATENCY = 1450
#: More in flight costs the GEMMs much. So only a link that is faster than PCIe 5, in GB/s, gets it.
_LEAST_SLICES, _MOST_SLICES, _PCIE_5 = 3, 8, 64
_TRIES = 3

#: Adds one direction's transfer with a rank, which goes outward or not, to a plan.
_Adder = Callable[[Plan, Stream, int, bool], None]
_known: dict[object, Rates] = {}


def pace_for(gb_s: float) -> int:
    """The bytes in flight for a slow link."""
    slices = max(_LEAST_SLICES, round(gb_s * _LATENCY / BULK_SLICE_BYTES))
    return BULK_SLICE_BYTES * (slices if gb_s > _PCIE_5 else min(slices, _MOST_SLICES))


def measure(transport: SharedTransport) -> Rates:
    """As this rank saw them. A process times each link once."""
    key = (transport.name, transport.device, transport.ops.name, *transport.peers.group.members)
    if key not in _known:
        rows, group = _STAGED_ROWS if transport.staged else _DIRECT_ROWS, transport.peers.group
        memory = transport.share(2 * rows * _ROW.x_bytes)
        try:
            _known[key] = _Probe(transport, memory, rows).rates()
        finally:
            group.attempt(memory.unmap, "end the timing of the link")
            memory.free()
    return _known[key]


class _Probe:
    """Rows are written to the first half of another rank's block, and read from its second."""

    def __init__(self, transport: SharedTransport, memory: SharedMemory, rows: int) -> None:
        self._transport, self._group, self._rows = transport, transport.peers.group, rows
        self._device = transport.device
        self._there = Buffers(memory.blocks(transport.peers))
        self._here = self._group.attempt(
            partial(_ROW.empty, 2 * rows, self._device), "allocate rows to time the link"
        )
        self._queues = [torch.cuda.Stream(self._device) for _ in range(max(2, self._group.size))]

    def rates(self) -> Rates:
        sms = Stream.of_caller(self._device).sms
        kernels, pace = self._time(partial(self._by_kernel, 0), sms), 0
        if kernels < FAST and not self._transport.staged and (size := self._group.size) > 2:
            # Without a switch, each pair of GPUs has only a share of their NVLinks.
            kernels = max(kernels, self._time(partial(self._by_kernel, 0), sms, size - 1))
        if kernels < FAST:
            kernels = max(kernels, self._time(partial(self._by_kernel, pace_for(_PCIE_5)), sms))
            pace = pace_for(kernels)
        two_sms = self._time(partial(self._by_kernel, 0), 2)
        return Rates(kernels, self._time(self._by_engines, sms), two_sms / 2, pace)

    def _by_kernel(self, pace: int, plan: Plan, stream: Stream, rank: int, outward: bool) -> None:
        first = 0 if outward else self._rows
        here = self._here[first:]
        there = Rows(self._there.x.addresses[rank] + first * _ROW.x_bytes)  # type: ignore[arg-type]
        job = Transfer(_ROW, self._rows, pace if outward else READS_PER_WRITE * pace)
        ends = (here, there) if outward else (there, here)
        self._transport.ops.copy(
            plan, stream, NO_HANDSHAKE, job, *ends, rows=self._rows, writes=outward
        )

    def _by_engines(self, plan: Plan, stream: Stream, rank: int, outward: bool) -> None:
        first = 0 if outward else self._rows
        runs = [[Run(rank, first, first, self._rows)]]
        self._transport.ops.carry(plan, stream, _ROW, self._here, self._there, runs, 0, outward)

    def _time(self, add: _Adder, sms: int, peers: int = 1) -> float:
        """The slowest rank's best try, with the next `peers` ranks at once.

        A staged row crosses twice, both ways at once.
        """
        plan, caller, group = Plan(self._device), Stream.of_caller(self._device), self._group
        staged = self._transport.staged
        queues = self._queues[: 2 if staged else peers]
        streams = [Stream(self._device, queue, sms // len(queues)) for queue in queues]
        for stream in streams:
            plan.follow(stream, caller)
        for _, peer, outward in product(range(2), range(peers), (True, False)):
            stream = streams[not outward if staged else peer]
            add(plan, stream, (group.rank + 1 + peer) % group.size, outward)
        for stream in streams:
            plan.follow(caller, stream)

        def once() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record(queue := torch.cuda.current_stream(self._device))
            plan.run(None)
            end.record(queue)
            end.synchronize()
            return start.elapsed_time(end)

        ms = min(self._group.attempt(once, "time the link") for _ in range(_TRIES))
        ms = max(self._group.gather(ms, "agree on the link's rate"))
        return (2 if staged else 4) * peers * self._rows * _ROW.x_bytes / ms / 1e6
