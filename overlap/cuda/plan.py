"""Launch plans: work that is lowered once to ready driver calls, and then replayed.

A plan is written against a **frame**, an object that does not exist yet. `FRAME.rows.x` stands for
`frame.rows.x`, and may be given wherever a kernel takes an address or a number. A replay reads
those few values from its frame, writes them into the kernels' arguments in one go,
and makes the calls. So a plan holds no tensor of a call, and weights may move between replays.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_void_p
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from overlap.cuda import driver, kernel
from overlap.cuda.arguments import Arguments, Ref
from overlap.cuda.compiler import Source
from overlap.cuda.stream import Stream
from overlap.cuda.triton_compiler import HIDDEN_PARAMETERS, TritonSource

T = TypeVar("T")
#: Returns the driver's status, or None.
Call = Callable[[], int | None]

_NULL = c_void_p()
_NO_TIMING = 2
_WAIT_VALUE_32, _MEMORY_OPERATION_WORDS = 1, 6


class Event:
    """A mark that a plan records again in each replay. A wait is for the last record before it."""

    def __init__(self, device: torch.device) -> None:
        self.handle, self.last = c_void_p(), None
        if driver.has_streams(device):
            api = driver.library()
            with driver.context(device):
                driver.check(api.cuEventCreate(ctypes.byref(self.handle), _NO_TIMING), "an event")
            weakref.finalize(self, api.cuEventDestroy_v2, self.handle).atexit = False

    def synchronize(self) -> None:
        """Block the host until the last record is reached."""
        if self.handle:
            driver.check(driver.library().cuEventSynchronize(self.handle), "waiting for the GPU")
        elif self.last is not None:
            self.last.synchronize()


class Plan:
    """Launches, waits and Python calls, in the order in which they were added."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = driver.has_streams(device)
        self._arguments = Arguments()
        #: Each entry's stream, and what makes its call once the arguments have their place.
        self.entries: list[tuple[Stream, Callable[[], Call]]] = []
        self._calls: list[Call] | None = None
        self._kept: list[object] = []
        self._caller, self._frame = c_void_p(), [None]
        self._lock = threading.Lock()
        if self._on_gpu:
            self._context, self._current_context = driver.primary_context(device).value, c_void_p()
            current = ctypes.byref(self._current_context)
            self._get_context = partial(driver.library().cuCtxGetCurrent, current)

    def _handle(self, stream: Stream) -> c_void_p:
        return self._caller if stream.queue is None else c_void_p(stream.handle)

    def _add(self, stream: Stream, function: Callable[..., Any], *arguments: Any) -> None:
        self.entries.append((stream, partial(partial, function, *arguments)))

    def launch(
        self,
        source: Source,
        stream: Stream,
        /,
        *,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
        **fields: Any,
    ) -> None:
        """Add a kernel, which is loaded now. `fields` are those of its `Args`; others are zero."""
        function = c_void_p(kernel.load(source, self.device))
        arguments, status = self._arguments, kernel.status(stream)
        offset, handle = arguments.add(source.arguments, fields), self._handle(stream)
        self._kept += status, stream

        def make() -> Call:
            pointers = (c_void_p * 2)(arguments.address + offset, ctypes.addressof(status))
            grid = (blocks, 1, 1, threads, 1, 1, shared_bytes)
            return partial(driver.library().cuLaunchKernel, function, *grid, handle, pointers, None)

        self.entries.append((stream, make))

    def launch_triton(
        self, source: TritonSource, stream: Stream, /, *, blocks: int, **fields: Any
    ) -> None:
        """The same for a Triton kernel, which takes each field as a parameter of its own."""
        loaded, arguments = kernel.load_triton(source, self.device), self._arguments
        offset = arguments.add(source.arguments, {**fields, "visited": stream.visited})
        function, handle = c_void_p(loaded.function), self._handle(stream)
        self._kept.append(stream)

        def make() -> Call:
            addresses = [arguments.address + offset + field for field in source.offsets()]
            addresses += [ctypes.addressof(_NULL)] * HIDDEN_PARAMETERS
            pointers = (c_void_p * len(addresses))(*addresses)
            grid = (blocks, 1, 1, loaded.threads, 1, 1, loaded.shared_bytes)
            return partial(driver.library().cuLaunchKernel, function, *grid, handle, pointers, None)

        self.entries.append((stream, make))

    def call(self, stream: Stream, function: Callable[..., None], *arguments: Any) -> None:
        """Add Python code that queues its work on `stream`. It gets the values of any `Ref`."""
        values = self._values(arguments)

        def run() -> None:
            with stream.use():
                function(*values())

        self._add(stream, run)

    def call_driver(self, stream: Stream, function: Callable[..., None], *arguments: Any) -> None:
        """The same for code that calls the driver itself. It gets the stream's handle first."""
        values, handle = self._values(arguments), self._handle(stream)
        self._add(stream, lambda: function(handle, *values()))

    def _values(self, arguments: Sequence[Any]) -> Callable[[], list[Any]]:
        frame, given = self._frame, list(arguments)
        getters = [(n, a.getter()) for n, a in enumerate(arguments) if isinstance(a, Ref)]

        def values() -> list[Any]:
            found = given.copy()
            for position, getter in getters:
                found[position] = getter(frame[0])
            return found

        return values

    def record(self, stream: Stream, event: Event | None = None) -> Event:
        """Mark all that is on `stream` so far."""
        event = event or Event(self.device)
        self._kept.append(event)
        if self._on_gpu:
            self._add(stream, driver.library().cuEventRecord, event.handle, self._handle(stream))
        else:
            self._add(stream, lambda: setattr(event, "last", stream.resolved().record()))
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        """Hold `stream` back until the mark is reached."""
        self._kept.append(event)
        if self._on_gpu:
            wait = driver.library().cuStreamWaitEvent
            self._add(stream, wait, self._handle(stream), event.handle, 0)
        else:
            self._add(stream, lambda: stream.resolved().wait(event.last))

    def follow(self, stream: Stream, other: Stream) -> None:
        """Hold `stream` back until `other` has done all that is on it so far."""
        if stream.queue is not other.queue:
            self.wait(stream, self.record(other))

    def wait_for_words(self, stream: Stream, addresses: Sequence[int], least: int) -> None:
        """Hold a GPU's `stream` back until each word is at least `least`. It takes no SM."""
        for first in range(0, len(addresses), 255):  # the driver's limit for one batch
            some = addresses[first : first + 255]
            batch = np.zeros((len(some), _MEMORY_OPERATION_WORDS), np.uint64)
            batch[:, 0], batch[:, 1], batch[:, 2] = _WAIT_VALUE_32, some, least
            self._kept.append(batch)
            function, start = driver.library().cuStreamBatchMemOp_v2, c_void_p(batch.ctypes.data)
            self._add(stream, function, self._handle(stream), len(some), start, 0)

    def run(self, frame: Any, queue: Callable[[list[Call]], None] | None = None) -> None:
        """Replay it. `queue`, if given, gets the calls and has to pass them all to `make_calls`."""
        with self._lock:
            self._frame[0] = frame
            pushes = False
            if self._on_gpu:
                self._caller.value = driver.current_stream(self.device)
                self._get_context()
                if pushes := self._current_context.value != self._context:
                    driver.push_context(self.device)
            try:
                self._arguments.bind(frame)
                if self._calls is None:
                    self._calls = [make() for _, make in self.entries]
                (queue or make_calls)(self._calls)
            finally:
                self._frame[0] = None
                if pushes:
                    driver.pop_context()


def make_calls(calls: Sequence[Call]) -> None:
    """Queue some of a plan's work."""
    for call in calls:
        if status := call():
            driver.check(status, getattr(call, "func", call).__name__)


@contextmanager
def at_once(device: torch.device) -> Iterator[Plan]:
    """A plan of real tensors that runs once, when the context ends. For work off the hot path."""
    plan = Plan(device)
    yield plan
    plan.run(None)


class Cache(Generic[T]):
    """What was lowered for the newest keys."""

    def __init__(self, size: int = 256) -> None:
        self._size, self._entries = size, dict[Any, T]()
        #: How often something was lowered.
        self.misses = 0

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Any, lower: Callable[..., T], *arguments: Any) -> T:
        """`lower(*arguments)` must depend on nothing that the key leaves out."""
        if (found := self._entries.get(key)) is not None:
            return found
        self.misses += 1
        self._entries[key] = found = lower(*arguments)
        if len(self._entries) > self._size:
            del self._entries[next(iter(self._entries))]
        return found

    def clear(self) -> None:
        """Forget everything."""
        self._entries.clear()


def rounded_up(count: int, digits: int) -> int:
    """To so many binary digits, so that a count that changes in every call takes few values."""
    dropped = max(count.bit_length() - digits, 0)
    return -(-count >> dropped) << dropped


def bucket(count: int) -> int:
    """The power of two for which grids are sized. A kernel takes any count with any grid."""
    return 1 << max(count - 1, 31).bit_length()
