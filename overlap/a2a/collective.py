"""Rows go through NCCL or gloo, between our own pack and reduce steps."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from overlap.a2a.group import Group, destroy
from overlap.a2a.ops import OPEN, Ops, Places
from overlap.a2a.plan import Counts, Piece, Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.tag import Tag, require_same
from overlap.a2a.transport import Combine, Dispatch, Request, Transport
from overlap.cuda import Stream
from overlap.errors import ExchangeError
from overlap.sm_partition import Lanes

_NCCL_MOST_BLOCKS = 32


@dataclass(frozen=True)
class _Announced:
    """A tag, and the other ranks' tags, which are on the host once `arrived` is reached."""

    tag: Tag
    tags: Tensor
    arrived: torch.cuda.Event | None


class CollectiveTransport(Transport):
    """Packing, the collective and the sum take turns on one stream, each with the whole lane."""

    name = "collective"

    def __init__(self, ops: Ops, device: torch.device, group: Group, comm_sms: int) -> None:
        super().__init__(ops, device, group.rank, group.size)
        self._timeout = group.timeout
        self._unchecked: deque[_Announced] = deque()
        self._nccl, self._aborted = None, False
        if device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options.config.max_ctas = min(comm_sms, _NCCL_MOST_BLOCKS)
            # NCCL's own deadline ends the process, so it is only the backstop for `settle`.
            self._nccl = group.new_process_group("nccl", 2 * group.timeout + 60, options)
        self._group = self._nccl or group.gloo

    @contextmanager
    def _communicating(self, tag: Tag, stream: Stream) -> Iterator[None]:
        try:
            with stream.use():
                yield
        except RuntimeError as error:
            raise ExchangeError(
                f"{tag} failed on rank {self.rank} (timeout {self._timeout:g} s): {error}"
            ) from error

    def _gather(self, mine: Tensor) -> Tensor:
        everyone = mine.new_empty((self.ranks, *mine.shape))
        dist.all_gather(list(everyone), mine, group=self._group)
        return everyone

    def announce(self, tag: Tag, stream: Stream) -> None:
        """Exchange tags. On a GPU the host does not wait: it compares them when they are there."""
        with self._communicating(tag, stream):
            mine = torch.tensor(tag, device="cpu", pin_memory=self._nccl is not None)
            tags = self._gather(mine.to(self.device, non_blocking=True))
            tags = tags.to("cpu", non_blocking=True)
        self._unchecked.append(_Announced(tag, tags, stream.record()))
        self.raise_if_failed()

    def _compare_tags(self) -> None:
        while self._unchecked and self._failure is None:
            oldest = self._unchecked[0]
            if oldest.arrived is not None and not oldest.arrived.query():
                break
            self._unchecked.popleft()
            try:
                for rank, other in enumerate(oldest.tags.tolist()):
                    require_same(self.rank, oldest.tag, rank, other)
            except ExchangeError as error:
                self.fail(str(error))

    def raise_if_failed(self) -> None:
        self._compare_tags()
        super().raise_if_failed()

    def settle(self) -> None:
        """Wait until every rank has come to the last exchange. If one has not, end NCCL's waits."""
        oldest, since = None, 0.0
        while self._unchecked and self._failure is None:
            if self._unchecked[0] is not oldest:
                oldest, since = self._unchecked[0], time.monotonic()
            waited = time.monotonic() - since
            if waited > self._timeout:
                late = f"a rank did not come to {oldest.tag}"
                self.fail(f"{late} within the timeout of {self._timeout:g} s")
            time.sleep(min(waited / 100, 1e-3))
            self._compare_tags()
        if self._failure is not None and self._nccl is not None and not self._aborted:
            self._aborted = True
            self._nccl.abort()

    def _share_reports(self, request: Request, routes: Tensor, bounds: list[int]) -> Counts:
        tag, stream = request.tag, request.stream
        self.announce(tag, stream)
        reports = self._report(request, routes, bounds)
        with self._communicating(tag, stream):
            everyone = self._gather(reports).to("cpu", non_blocking=True)
        self.settle()
        self.raise_if_failed()
        stream.synchronize()
        return everyone.numpy()

    def swap(
        self, out: Rows, rows: Rows, outgoing: list[int], incoming: list[int], tag: Tag, on: Stream
    ) -> None:
        """Queue the all-to-all of a piece's rows."""
        with self._communicating(tag, on):
            for received, sent in zip(out.tensors(), rows.tensors(), strict=True):
                dist.all_to_all_single(received, sent, incoming, outgoing, group=self._group)

    def dispatch(self, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag) -> Dispatch:
        self.announce(tag, lanes.comm)
        return _Dispatch(self, plan, lanes, tokens, tag)

    def combine(self, plan: Plan, lanes: Lanes, row: Format, tag: Tag) -> Combine:
        self.announce(tag, lanes.comm)
        return _Combine(self, plan, lanes, row, tag)

    def close(self) -> None:
        destroy(self._nccl)


class _Packed:
    """Scratch for the remote rows of one piece of this rank's tokens, rank after rank."""

    def __init__(self, transport: Transport, plan: Plan, row: Format) -> None:
        self._rank = transport.rank
        pieces = [piece for chunk in plan.chunks for piece in chunk.pieces]
        most = max((sum(self.remote(piece.sent)) for piece in pieces), default=0)
        self._rows = row.empty(most, transport.device)

    def remote(self, counts: list[int]) -> list[int]:
        return [0 if rank == self._rank else count for rank, count in enumerate(counts)]

    def rows(self, piece: Piece) -> Rows:
        return self._rows[: sum(self.remote(piece.sent))]

    def places(self, piece: Piece, own: Rows | None) -> Places:
        rows: list[Rows | None] = [self._rows] * len(piece.sent)
        first = [0, *accumulate(self.remote(piece.sent))][:-1]
        rows[self._rank], first[self._rank] = own, piece.first[self._rank]
        return Places(rows, first)


class _Dispatch(Dispatch):
    transport: CollectiveTransport

    def __init__(
        self, transport: CollectiveTransport, plan: Plan, lanes: Lanes, tokens: Rows, tag: Tag
    ) -> None:
        super().__init__(transport, plan, lanes, tokens)
        row = Format.of(tokens, plan.top_k)
        self.rows = row.empty(plan.rows, transport.device)
        self._packed, self._tag = _Packed(transport, plan, row), tag

    def send(self, chunk: int) -> None:
        packed, stream = self._packed, self.lanes.comm
        for piece in self.plan.chunks[chunk].pieces:
            self.transport.ops.dispatch(
                stream,
                OPEN,
                self.tokens[piece.tokens],
                self.plan.routes[piece.tokens],
                packed.places(piece, own=None),
                self.plan.experts_per_rank,
            )
            outgoing, incoming = packed.remote(piece.sent), packed.remote(piece.received)
            self.transport.swap(
                self.rows[piece.remote], packed.rows(piece), outgoing, incoming, self._tag, stream
            )


class _Combine(Combine):
    def __init__(
        self, transport: CollectiveTransport, plan: Plan, lanes: Lanes, row: Format, tag: Tag
    ) -> None:
        super().__init__(plan, lanes)
        self.rows = row.empty(plan.rows, transport.device)
        self.result = row.empty(plan.tokens, transport.device)
        self._transport, self._packed, self._tag = transport, _Packed(transport, plan, row), tag

    def receive(self, chunk: int) -> None:
        packed, stream = self._packed, self.lanes.comm
        for piece in self.plan.chunks[chunk].pieces:
            outgoing, incoming = packed.remote(piece.received), packed.remote(piece.sent)
            self._transport.swap(
                packed.rows(piece), self.rows[piece.remote], outgoing, incoming, self._tag, stream
            )
            self._transport.ops.combine(
                stream,
                OPEN,
                self.result[piece.tokens],
                self.plan.routes[piece.tokens],
                packed.places(piece, own=self.rows),
            )
