"""A group's runtime, and how a buffer's calls run on its comm lane.

For the length of a call the lane's stream is the current one. So PyTorch's kernels, which sort and
copy the rows, keep to the lane's SMs as ours do, and the caller's stream need not wait for any.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.config import RuntimeConfig
from overlap.cuda import Stream, capturing, driver
from overlap.deep_ep.utils import EventHandle, EventOverlap
from overlap.errors import ConfigError, InputError, OverlapError
from overlap.runtime.by_group import new_runtime
from overlap.sm_partition import Lanes

_settings: dict[str, Any] = {}
_lanes: dict[ProcessGroup, "CommLane"] = {}


@dataclass
class Work:
    """One call on the lane."""

    lanes: Lanes
    #: What it adds here, the caller's stream will read.
    results: list[Tensor | None] = field(default_factory=list)
    #: It gets its event when the call has been queued.
    end: EventOverlap = field(default_factory=EventOverlap)


def _mark(event: object) -> torch.cuda.Event | None:
    event = event.event if isinstance(event, EventOverlap) else event
    if event is not None and not isinstance(event, EventHandle):
        raise InputError(f"an event must be an EventOverlap or an EventHandle, not {event!r}")
    return None if event is None else event.mark


def _keep_for(stream: Stream, tensors: Iterable[Any]) -> None:
    """Stop the allocator from reusing another stream's tensors before this one has read them."""
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.is_cuda and stream.queue is not None:
            tensor.record_stream(stream.queue)


class CommLane:
    """All buffers of a group share one, since frameworks replace theirs as their needs grow."""

    def __init__(self, group: ProcessGroup, sms: int) -> None:
        self._fixed = _settings.get("comm_sms", "auto") != "auto"
        self.runtime = new_runtime(group, _settings | ({} if self._fixed else {"comm_sms": sms}))
        self.engine = self.runtime.engine
        #: Those that have not been destroyed.
        self.buffers = 0
        self._comm_only: dict[Lanes, Lanes] = {}
        self._last = self.stream

    @property
    def sms(self) -> int:
        """How many were last asked for."""
        return self.runtime.partition.asked_sms

    @property
    def stream(self) -> Stream:
        """The one that the last call ran on."""
        return self.runtime.partition.lanes.comm

    def _lanes_of(self, sms: int) -> Lanes:
        partition = self.runtime.partition
        if type(sms) is not int or sms < 0:
            raise InputError(f"num_sms must be an integer of at least 0, not {sms!r}")
        if sms not in (0, self.sms) and not self._fixed:
            if self.engine.transport.counts_by_collective:  # NCCL needs a new communicator
                self.runtime.configure(comm_sms=sms)
            else:
                with driver.context(self.engine.device):
                    partition.divide(sms)
        lanes = partition.lanes
        if lanes not in self._comm_only:
            self._comm_only[lanes] = replace(lanes, compute=lanes.comm)
        return self._comm_only[lanes]

    @contextmanager
    def call(
        self, inputs: Iterable[Any], sms: int, previous: Any, asynchronous: bool, also: Any = None
    ) -> Iterator[Work]:
        """Queue the context's work on `sms` SMs, or for 0 on as many as the last call had.

        It starts after the event `previous`, or else after all that the caller's stream has queued,
        and after the event `also`.
        """
        device = self.engine.device
        if self.engine.closed:
            raise OverlapError("this buffer's runtime is closed")
        if capturing(device):
            raise InputError("deep_ep's calls cannot be captured in a CUDA graph")
        first, second = _mark(previous), _mark(also)
        work, caller = Work(self._lanes_of(sms)), Stream.current(device)
        stream = work.lanes.comm
        stream.wait(first or caller.record())
        stream.wait(second)
        if stream.queue is not self._last.queue:  # handles hold tensors of the stream before
            stream.wait(self._last.record())
            self._last = stream
        _keep_for(stream, inputs)
        with stream.use(), torch.no_grad():
            yield work
            done = EventHandle()
        _keep_for(caller, work.results)
        if asynchronous:
            work.end.event = done
        else:
            done.current_stream_wait()


def use_settings(settings: dict[str, Any]) -> None:
    """For the groups that are connected from now on."""
    config, usual = RuntimeConfig.parse(settings), RuntimeConfig.parse({})
    for key in ("mirror", "capacity_factor", "dispatch_dtype"):
        if getattr(config, key) != getattr(usual, key):
            raise ConfigError(f"{key} cannot be set for deep_ep")
    _settings.clear()
    _settings.update(settings)


def of(group: ProcessGroup, sms: int) -> CommLane:
    """The group's, or else a new one of so many SMs."""
    if not isinstance(group, ProcessGroup):
        raise ConfigError(f"group must be a process group that this rank is in, not {group!r}")
    if group not in _lanes or _lanes[group].engine.closed:
        _lanes[group] = CommLane(group, sms)
    return _lanes[group]
