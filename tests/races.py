"""Finds, on a CPU, what would be a race between streams on a GPU.

Work still runs when it is issued. But the lanes get stand-in queues with vector clocks, and every
operation notes which bytes it touches on which queue. Two accesses to a byte, one of them a write,
must be ordered by events, signals or the host. So must every access to a block before the block is
freed, since the allocator may hand it out again at once to the stream that it came from.
"""

import inspect
import threading
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from unittest import mock

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from overlap.a2a.ops import reference
from overlap.a2a.signals import Signals
from overlap.cuda import Stream
from overlap.sm_partition import Lanes

NAMES = ("caller", "compute", "send", "receive", "outward", "inward", "network")
CPU, aten = torch.device("cpu"), torch.ops.aten
READ, WRITE = 0, 1


@dataclass
class Event:
    detector: "Detector"
    clock: np.ndarray

    def synchronize(self):
        self.detector.merge(self.detector.host, self.clock)


class Queue:
    def __init__(self, detector, number):
        self.detector, self.number, self.clock = detector, number, np.zeros(len(NAMES), np.int32)

    def record_event(self):
        return Event(self.detector, np.maximum(self.clock, self.detector.host))

    def wait_event(self, event):
        self.detector.merge(self.clock, event.clock)

    def synchronize(self):
        self.record_event().synchronize()


@dataclass
class Block:
    ref: StorageWeakRef
    #: The queue that allocated it, if that was seen.
    owner: Queue | None
    #: When each queue last read and wrote each four bytes.
    times: np.ndarray
    origin: str


def where():
    places = (
        f"{frame.f_code.co_filename.rpartition('/')[2]}:{line}"
        for frame, line in traceback.walk_stack(inspect.currentframe().f_back)
        if "/overlap/" in frame.f_code.co_filename
    )
    return " < ".join(islice(places, 4))


def words_of(tensor, index):
    """Those of its storage in which its elements begin, or only the elements at `index`."""
    start, size = tensor.storage_offset(), tensor.itemsize
    if index is None and size <= 4 and tensor.is_contiguous():
        return slice(start * size // 4, (start + tensor.numel() - 1) * size // 4 + 1)
    last = start + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    places = torch.arange(start, last + 1).as_strided(tensor.shape, tensor.stride())
    places = places if index is None else aten.index.Tensor(places, index)
    return places.flatten().numpy() * size // 4


class Detector(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.queues = [Queue(self, number) for number in range(len(NAMES))]
        self.host, self.races = np.zeros(len(NAMES), np.int32), []
        self._heap = None
        self._blocks, self._raised, self._local = {}, {}, threading.local()

    @property
    def current(self):
        return getattr(self._local, "queue", self.queues[0])

    def merge(self, clock, other):
        self._look_for_frees()
        np.maximum(clock, other, out=clock)

    def _look_for_frees(self):
        # This runs at every operation. A key is also the pointer that its block's `ref` holds.
        for key in list(filter(torch.UntypedStorage._expired, self._blocks)):
            block = self._blocks.pop(key)
            if block.owner and block.times.size:
                late = block.times.max((0, 2)) > np.maximum(block.owner.clock, self.host)
                if late.any():
                    self.races.append(f"freed while {NAMES[late.argmax()]} uses it: {block.origin}")

    def _block(self, tensor, owner=None):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._blocks:
            times = np.zeros((2, len(NAMES), -(-storage.nbytes() // 4)), np.int32)
            self._blocks[storage._cdata] = Block(StorageWeakRef(storage), owner, times, where())
        return self._blocks[storage._cdata]

    def _in_its_segment(self, tensor):
        """Rows in the heap have a storage of their own, but the senders write to the segment's."""
        for segment in self._heap.segments if self._heap else ():
            if 0 <= (offset := tensor.data_ptr() - segment.own.data_ptr()) < segment.size:
                whole = segment.own.view(tensor.dtype)
                return whole.as_strided(tensor.shape, tensor.stride(), offset // tensor.itemsize)
        return tensor

    def _touch(self, tensor, how, index=None):
        if not torch.is_tensor(tensor) or isinstance(tensor, DTensor) or not tensor.numel():
            return
        tensor = self._in_its_segment(tensor)
        queue, block = self.current, self._block(tensor)
        words = words_of(tensor, index)
        conflicting = block.times[WRITE - how :, :, words]
        if (late := conflicting.max((0, 2), initial=0) > queue.clock).any():
            self.races.append(f"{NAMES[queue.number]} against {NAMES[late.argmax()]}: {where()}")
        block.times[how, queue.number, words] = queue.clock[queue.number]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, queue = kwargs or {}, self.current
        result = function(*args, **kwargs)
        self.merge(queue.clock, self.host)
        if function.is_view or function.overloadpacket in (aten._unsafe_view, aten.set_):
            return result
        queue.clock[queue.number] += 1
        fills = "empty" not in function.name()
        inputs = set(map(id, tree_leaves((args, kwargs))))
        for leaf in tree_leaves(result):
            if type(leaf) is torch.Tensor and id(leaf) not in inputs:
                self._block(leaf, queue)
                self._touch(leaf if fills else None, WRITE)
        if not fills or "_like" in function.name() or "::new_" in function.name():
            return result
        given = {
            **dict(zip((a.name for a in function._schema.arguments), args, strict=False)),
            **kwargs,
        }
        for at, argument in enumerate(function._schema.arguments):
            writes = argument.is_write or (function.namespace == "c10d" and at == 0)
            indexed = at == 0 and function in (aten.index.Tensor, aten.index_put_.default)
            value = given.get(argument.name)
            for leaf in [value] if torch.is_tensor(value) else tree_leaves(value):
                self._touch(leaf, WRITE if writes else READ, args[1] if indexed else None)
        return result

    @contextmanager
    def _use(self, stream):
        before, self._local.queue = self.current, stream.queue or self.current
        try:
            yield
        finally:
            self._local.queue = before

    @contextmanager
    def watching(self, runtime):
        """Give the runtime's lanes our queues. Only this rank's own signals order anything."""
        compute = Stream(CPU, self.queues[1], 8 if runtime.partition.mode == "off" else 24)
        streams = [compute, *(Stream(CPU, queue, 8) for queue in self.queues[2:])]
        lanes = Lanes.of(*streams[: 6 if "two-hop" in runtime.transport.name else 5])
        poll, release = Signals.poll, reference._release
        self._heap = getattr(getattr(runtime.transport, "inner", runtime.transport), "heap", None)

        def raise_signal(handshake):
            if handshake.raised is not None:
                key = handshake.raised.ctypes.data, handshake.level
                self._raised[key] = self.current.record_event()
            release(handshake)

        def await_signal(signals, levels, level):
            poll(signals, levels, level)
            self.merge(
                self.current.clock, self._raised[levels[signals.rank :].ctypes.data, level].clock
            )

        changes = [
            (Stream, "current", lambda device: Stream(CPU, self.current, 8)),
            (Stream, "use", lambda stream: self._use(stream)),
            (reference, "_release", raise_signal),
            (Signals, "poll", await_signal),
            (runtime.partition, "lanes", lanes),
            (runtime.partition, "whole", lanes),
        ]
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(mock.patch.object(*change))
            if runtime.config.mirrored_nodes > 1:  # its network keeps a stream
                runtime.transport.configure(runtime.config, lanes)
            stack.enter_context(self)
            yield
        self._look_for_frees()
