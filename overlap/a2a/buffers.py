"""The shared buffers that one pass after another uses.

Each channel has four. The other ranks push rows into `receive` and pull results from `send`. The
`ids` and the `weights` are the picks of either: a pass has them in one direction at most.
"""

from collections.abc import Callable
from typing import Literal

import torch

from overlap.a2a.memory import SharedMemory
from overlap.a2a.ops import NO_HANDSHAKE, Ops, Transfer
from overlap.a2a.peers import Peers
from overlap.a2a.rows import Buffers, Format, Rows, as_rows
from overlap.cuda import Stream, at_once, capturing
from overlap.errors import DeviceError, InputError

#: The buffer that a pass's rows go through. None is for rows that have a place of their own.
Name = Literal["receive", "send"] | None

_HEADROOM = 1.25
_LEAST_BYTES = 2**20


def buffer_bytes(need: int, headroom: float = _HEADROOM) -> int:
    """The size of a buffer after a call that needed this many bytes has made it grow."""
    return max(1, -(-int(need * headroom) // _LEAST_BYTES)) * _LEAST_BYTES


def refuse_growth_in_a_graph(device: torch.device) -> None:
    """The ranks would have to wait for each other's GPUs, which a capture forbids."""
    if capturing(device):
        raise InputError("buffers cannot grow in a graph: run the step once before its capture")


def _parts(name: Name, row: Format) -> list[tuple[str, torch.dtype, int] | None]:
    """The buffer, the dtype and the width of a row's `x`, `ids` and `weights`."""
    return [
        (name, row.dtype, row.hidden) if name else None,
        ("ids", torch.int32, row.top_k) if row.ids else None,
        ("weights", row.weight_dtype, row.top_k) if row.weights else None,
    ]


class BufferSet:
    """A buffer is made when a pass first needs it, and has the same size on every rank."""

    def __init__(
        self,
        peers: Peers,
        device: torch.device,
        share: Callable[[int], SharedMemory],
        headroom: float = _HEADROOM,
    ) -> None:
        self._headroom = headroom
        self._peers, self._device, self._share = peers, device, share
        self._memory: dict[tuple[int, str], SharedMemory] = {}
        #: Buffers that have been outgrown, but that a graph may still use.
        self._retired: list[SharedMemory] = []
        #: For a channel, a name and a format: the rows that fit, and where they are.
        self._views: dict[tuple[int, Name, Format], tuple[int, Buffers, Rows]] = {}

    def reserve(self, channel: int, name: Name, row: Format, rows: int) -> int:
        """Make room for `rows`, and return the rows that fit. All ranks ask for the same."""
        view = self._views.get((channel, name, row))
        if view is None or view[0] < rows:
            for buffer, dtype, width in filter(None, _parts(name, row)):
                need, memory = (
                    max(rows, 1) * width * dtype.itemsize,
                    self._memory.get((channel, buffer)),
                )
                if memory is None or memory.size < need:
                    self._grow((channel, buffer), buffer_bytes(need, self._headroom))
            view = self._views[channel, name, row] = self._view(channel, name, row)
        return view[0]

    def everyones(self, channel: int, name: Name, row: Format) -> Buffers:
        """Where the ranks' rows of this format are, after `reserve`."""
        return self._found(channel, name, row)[1]

    def own(self, channel: int, name: Name, row: Format) -> Rows:
        """This rank's, as far as they reach."""
        return self._found(channel, name, row)[2]

    def _found(self, channel: int, name: Name, row: Format) -> tuple[int, Buffers, Rows]:
        if (channel, name, row) not in self._views:  # another buffer has grown since
            self.reserve(channel, name, row, 0)
        return self._views[channel, name, row]

    # The views outlive a call, and inference tensors could not be written in a training step.
    @torch.inference_mode(False)
    def _view(self, channel: int, name: Name, row: Format) -> tuple[int, Buffers, Rows]:
        parts = [part and (self._memory[channel, part[0]], *part[1:]) for part in _parts(name, row)]
        own = [part and as_rows(part[0].own, *part[1:]) for part in parts]
        blocks = [part and part[0].blocks(self._peers) for part in parts]
        room = min(len(rows) for rows in own if rows is not None)
        return room, Buffers(*blocks), Rows(*own)  # type: ignore[arg-type]

    def _grow(self, key: tuple[int, str], size: int) -> None:
        if (old := self._memory.get(key)) is not None:
            refuse_growth_in_a_graph(self._device)
            group = self._peers.group
            self._views.clear()
            del self._memory[key]
            if group.health.captured:
                self._retired.append(old)
            else:
                Stream.current(self._device).synchronize()  # which has waited for the last pass
                group.attempt(old.unmap, "give up its buffers")
                old.free()
        self._memory[key] = self._share(size)

    def memories(self) -> list[SharedMemory]:
        """All that has to be freed. No pass may follow."""
        self._views.clear()
        return [*self._memory.values(), *self._retired]

    def verify(self, ops: Ops) -> None:
        """Have every rank write to every receive buffer, then read all of them.

        Some machines report peer access and then lose the data.
        """
        group, device, row = self._peers.group, self._device, Format(torch.float32, 256, 1)
        size, stream, job = group.size, Stream.of_caller(device), Transfer(row, group.size)
        self.reserve(0, "receive", row, size)
        buffers = self.everyones(0, "receive", row).x
        payloads = torch.arange(1, size * size * 256 + 1, dtype=row.dtype, device=device)
        payloads = payloads.view(size, size, 256)  # [owner, writer]

        def place(owner: int, writer: int) -> Rows:
            if buffers.owners:
                return Rows(buffers.rows(owner, row.dtype, row.hidden)[writer:])
            return Rows(buffers.addresses[owner] + writer * row.x_bytes)  # type: ignore[arg-type]

        def write() -> None:
            with at_once(device) as plan:
                for owner in range(size):
                    payload, target = (
                        Rows(payloads[owner, group.rank, None]),
                        place(owner, group.rank),
                    )
                    ops.copy(plan, stream, NO_HANDSHAKE, job, payload, target, rows=1)
            stream.resolved().synchronize()

        def read() -> None:
            for owner in range(size):
                seen = row.empty(size, device)
                with at_once(device) as plan:
                    ops.copy(plan, stream, NO_HANDSHAKE, job, place(owner, 0), seen, rows=size)
                if not torch.equal(seen.x, payloads[owner]):
                    whose = group.members[owner]
                    raise DeviceError(f"the test payload in rank {whose}'s buffer is corrupt")

        group.attempt(write, "write to the other ranks")
        group.attempt(read, "read from the other ranks")
