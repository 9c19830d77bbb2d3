"""A network whose other nodes are this process too."""

from collections import defaultdict, deque
from collections.abc import Sequence

import torch

from overlap.a2a.puts.port import Port, Put, Tag
from overlap.a2a.throttle import Throttle
from overlap.config import RuntimeConfig
from overlap.cuda import Cache, Plan, Stream
from overlap.distributed import Health
from overlap.sm_partition import Lanes

#: A put of whole slots is timed in such units, since its size changes from call to call.
_UNIT_BYTES = 16


class MirrorPort(Port):
    """What goes to node j comes back as if from node N - j, as in a `Mirror`.

    Like a network card it works beside the stream that has started the put. Whole slots are copied,
    and then a throttle waits out the time of the real rows.
    """

    name = "a mirror of our kernels' puts"

    def __init__(self, device: torch.device, health: Health, members: Sequence[int]) -> None:
        super().__init__(device, health, members, 0)
        self._throttle, self._plans = Throttle(None, device), Cache[tuple[Plan, Plan]]()
        self._link = Stream.of_caller(device)
        self._landed = defaultdict[int, deque[torch.cuda.Event | None]](deque)
        #: 0, and the rows of the put that the link is carrying.
        self._rows = torch.zeros(2, dtype=torch.int32, device=device)

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        self._link = lanes.outward
        self._throttle.set_rate(config.network_gb_s)
        self._plans.clear()

    def _lower(self, row_bytes: int) -> tuple[Plan, Plan]:
        start, finish = Plan(self.device), Plan(self.device)
        self._throttle.start(start, self._link)
        self._throttle.finish(finish, self._link, row_bytes, self._rows)
        return start, finish

    def put(self, stream: Stream, signal: int, put: Put, exchange: object) -> None:
        link, slots = self._link.resolved(), put.slots
        row_bytes = sum([run.row_bytes for run in put.runs])
        unit = _UNIT_BYTES if put.rows is None else row_bytes
        start, finish = self._plans.get(unit, self._lower, unit)
        link.wait(stream.resolved().record())
        with link.use():
            start.run(None)
            if put.rows is None:
                self._rows[1:].fill_(len(self.others) * put.slot_rows * row_bytes // unit)
            else:
                torch.sum(put.rows[1:], (0,), True, dtype=torch.int32, out=self._rows[1:])
            for run in put.runs:
                for node in self.others:
                    source = put.part(run.source, run, slots.leaving[node], put.slot_rows)
                    put.part(run.target, run, slots.arriving[-node], put.slot_rows).copy_(source)
            finish.run(None)
        self._landed[signal].append(link.record())

    def wait(self, stream: Stream, signal: int, tag: Tag | None = None) -> None:
        stream.resolved().wait(self._landed[signal].popleft())
