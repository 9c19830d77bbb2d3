"""The GPU's code path on a CPU, with a driver that only takes notes.

Kernels are neither compiled nor run, so tensors hold nothing of use. Every count is zero.
"""

import ctypes
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from overlap.a2a import select
from overlap.a2a.buffers import BufferSet
from overlap.a2a.ops import Kernels
from overlap.cuda import Stream, arguments, driver, kernel
from overlap.experts import select as experts
from overlap.moe import router
from overlap.router import fused
from overlap.runtime import spec
from overlap.sm_partition import Lanes, Partition

CPU, CALLER = torch.device("cpu"), 1


class Driver:
    """`log` has each call's name, and for work on a stream that stream and the arguments."""

    def __init__(self):
        self.log, self._sources = [], [None]

    def load(self, source, _):
        self._sources.append(source)
        return len(self._sources) - 1

    def load_triton(self, source, device):
        return kernel.Loaded(self.load(source, device), 32 * source.warps, 0)

    def cuLaunchKernel(self, function, *grid_and_more):
        source, (stream, pointers, _) = self._sources[function.value], grid_and_more[-3:]
        arguments = source.arguments.from_address(pointers[0])
        if source.entry == "count" and arguments.stamped:
            ctypes.c_uint32.from_address(arguments.stamped).value = arguments.stamp
        self.log.append((source.entry, stream.value, source.arguments.from_buffer_copy(arguments)))

    def cuStreamBatchMemOp_v2(self, stream, count, batch, _):
        words = np.frombuffer((ctypes.c_uint64 * (6 * count)).from_address(batch.value), np.uint64)
        self.log.append(
            ("wait for signals", stream.value, words.reshape(count, 6)[:, 1:3].tolist())
        )

    def cuEventRecord(self, event, stream):
        self.log.append(("record", stream.value, id(event)))

    def cuStreamWaitEvent(self, stream, event, _):
        self.log.append(("wait", stream.value, id(event)))

    def __getattr__(self, name):
        return lambda *_: self.log.append((name, None, None))

    def counts(self):
        """The launches, and all calls."""
        kinds = Counter(isinstance(arguments, ctypes.Structure) for *_, arguments in self.log)
        return kinds[True], len(self.log)


def _queue(handle):
    return SimpleNamespace(cuda_stream=handle, synchronize=lambda: None)


def _divide(partition, comm_sms):
    partition.asked_sms = comm_sms
    sizes = (132 - comm_sms, *[comm_sms] * 4)
    partition.lanes = Lanes.of(*(Stream(CPU, _queue(2 + n), sms) for n, sms in enumerate(sizes)))


@contextmanager
def stubbed_driver(architecture="sm_90a"):
    """Runtimes that are made in this context, on the CPU, lower our kernels."""
    stub = Driver()
    changes = [
        (driver, "library", lambda: stub),
        (driver, "has_streams", lambda device: True),
        (driver, "current_stream", lambda device: CALLER),
        (driver, "sm_count", lambda device: 132),
        (driver, "primary_context", lambda device: ctypes.c_void_p()),
        (driver, "architecture", lambda device: architecture),
        (kernel, "load", stub.load),
        (kernel, "load_triton", stub.load_triton),
        (select, "_ops", lambda *_: Kernels(hopper=True)),
        (experts, "_obstacle", lambda *_: None),
        (router, "can_fuse", lambda *_: True),
        (BufferSet, "verify", lambda *_: None),
        (Partition, "divide", _divide),
        (spec, "SMALL_CALL_BYTES", 32 * 2**20),
    ]
    with ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        stack.callback(fused._plan.cache_clear)
        stack.callback(arguments._encoded.cache_clear)
        yield stub
