"""The puts of NCCL's device API, GIN: one kernel starts them, and another waits for them."""

import functools
import threading
from ctypes import c_int, c_int64, c_uint64, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from overlap.a2a.faults import ErrorRecord, Fault, Problem
from overlap.a2a.ops.kernels import ERRORS, struct_of
from overlap.a2a.puts.communicator import Communicator
from overlap.a2a.puts.port import Port, Put, Tag, Window
from overlap.cuda import FRAME, Cache, Plan, Stream, at_once, fields_of, host_words, kernel
from overlap.cuda.nvcc import NcclSource, Toolkit
from overlap.distributed import Group

_RAIL = (
    "rail",
    struct_of(
        *fields_of(c_void_p, "comm failed"), ("patience", c_uint64), *fields_of(c_int, "nodes me")
    ),
)
_PutArgs = struct_of(
    _RAIL,
    ERRORS,
    *fields_of(c_void_p, "window slots rows started"),
    *fields_of(c_int64 * 2, "source target row_bytes"),
    *fields_of(c_int, "runs slot_rows signal"),
)
_WaitArgs = struct_of(
    _RAIL,
    ERRORS,
    *fields_of(c_void_p, "awaited tags"),
    ("tag", c_int64),
    *fields_of(c_int, "signal layer"),
)
#: How long a rank that closes waits for its last puts to leave.
_DRAINING_SECONDS = 10.0
_NO_TAG = (None, 0, 0)


@functools.cache
def sources(toolkit: Toolkit) -> tuple[NcclSource, NcclSource]:
    """The kernel that puts, and the one that waits."""
    return (
        NcclSource("a2a/puts/put.cu", "put", _PutArgs, toolkit=toolkit),
        NcclSource("a2a/puts/wait.cu", "wait", _WaitArgs, toolkit=toolkit),
    )


class _Putting(NamedTuple):
    signal: int
    window: int
    slots: Tensor
    rows: Tensor | None
    slot_rows: int
    #: The fields of each `Run` in turn.
    runs: list[int]


class _Waiting(NamedTuple):
    signal: int
    tags: Tensor | None
    tag: int
    layer: int


class GinPort(Port):
    """Each step of its making may fail on some ranks only: first `compile`, then `connect`.

    A wait that runs out tells the host, and holds its stream back until the job has failed. What
    follows it then poisons its results.
    """

    name = "our kernels, through NCCL's device API,"

    def __init__(self, rail: Group, device: torch.device, signals: int) -> None:
        super().__init__(device, rail.health, rail.members, rail.rank)
        self._group, self._plans = rail, Cache[Plan]()
        self._nccl: Communicator | None = None
        self._comm: Tensor | None = None
        self._started = torch.zeros(rail.size, dtype=torch.int64, device=device)
        self._awaited = torch.zeros(signals, dtype=torch.int64, device=device)
        self._fault = host_words(len(Fault._fields), torch.int32, device).numpy()
        self._errors = ErrorRecord(self._fault, None, self.health.flag)
        #: For each signal, the last pass that has put it.
        self._exchanges: dict[int, object] = {}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="overlap-puts", daemon=True)

    def compile(self) -> None:
        """Build and load all that depends on the installed NCCL."""
        toolkit = Toolkit.installed()
        self._nccl, self._sources = (
            Communicator(self._group, self.device, toolkit),
            sources(toolkit),
        )
        for source in self._sources:
            kernel.load(source, self.device)

    def connect(self) -> None:
        """Each node has a signal of its own for each of the port's, and a counter."""
        assert self._nccl is not None
        nodes = len(self.members)
        self._comm = self._nccl.connect(len(self._awaited) * nodes, nodes)
        self._thread.start()

    def window(self, size: int) -> Window:
        assert self._nccl is not None
        torch.cuda.synchronize(self.device)  # NCCL may block the driver until no kernel runs
        return self._nccl.window(size)

    def free(self, window: Window) -> None:
        assert self._nccl is not None
        torch.cuda.synchronize(self.device)
        self._nccl.free(window)

    def _launch(
        self, plan: Plan, waits: bool, stream: Stream, seconds: float, **fields: object
    ) -> None:
        rail = {
            "comm": self._comm,
            "failed": self.health.flag,
            "patience": int(seconds * 1e9),
            "nodes": len(self.members),
            "me": self.node,
        }
        plan.launch(
            self._sources[waits], stream, blocks=1, threads=32, shared_bytes=0, rail=rail,
            errors=self._errors, **fields,
        )  # fmt: skip

    def _lower_put(self, stream: Stream, runs: int) -> Plan:
        plan = Plan(self.device)
        source, target, row_bytes = (
            [FRAME.runs[3 * run + field] for run in range(runs)] for field in range(3)
        )
        self._launch(
            plan, False, stream, self.health.timeout, window=FRAME.window, slots=FRAME.slots,
            rows=FRAME.rows, started=self._started, source=source, target=target,
            row_bytes=row_bytes, runs=runs, slot_rows=FRAME.slot_rows, signal=FRAME.signal,
        )  # fmt: skip
        return plan

    def _lower_wait(self, stream: Stream) -> Plan:
        plan = Plan(self.device)
        self._launch(
            plan, True, stream, self.health.timeout, awaited=self._awaited, tags=FRAME.tags,
            tag=FRAME.tag, signal=FRAME.signal, layer=FRAME.layer,
        )  # fmt: skip
        return plan

    def put(self, stream: Stream, signal: int, put: Put, exchange: object) -> None:
        self._exchanges[signal], key = exchange, (stream, len(put.runs))
        runs = [number for run in put.runs for number in run]
        frame = _Putting(signal, put.window.handle, put.slots.table, put.rows, put.slot_rows, runs)
        self._plans.get(key, self._lower_put, *key).run(frame)

    def wait(self, stream: Stream, signal: int, tag: Tag | None = None) -> None:
        self._plans.get(stream, self._lower_wait, stream).run(_Waiting(signal, *(tag or _NO_TAG)))

    def look(self) -> None:
        if not self._fault[0] or self.health.failure is not None:
            return
        fault = Fault(*self._fault.tolist())
        if fault.problem != Problem.LATE:
            self.health.fail(fault.describe(self.members))
            return
        # Such a fault has the signal in the layer's place. The host does not see a graph's passes.
        exchange = "an exchange" if self.health.captured else self._exchanges[fault.layer]
        self.health.blame(exchange, [self.members[fault.found]])

    def _watch(self) -> None:
        while not self._stop.wait(self.health.period):
            self.look()

    def close(self) -> None:
        """This rank has had all its results, but the last that it has sent may still be here."""
        if self._comm is not None:
            torch.cuda.synchronize(self.device)  # a graph's replay runs on a stream of its own
            with at_once(self.device) as plan:
                stream = Stream.of_caller(self.device)
                self._launch(plan, False, stream, _DRAINING_SECONDS, started=self._started)
            torch.cuda.synchronize(self.device)
            self._comm = None
        self._stop.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        if self._nccl is not None:
            self._nccl.close()
