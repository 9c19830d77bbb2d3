"""Dispatch and combine without autograd, with the rows in the order of their ranks and tokens.

A transport delivers rows in an order of its own. So each pick travels twice, and its second copy
has for a weight the bits of a **key**, which says where the token is from. Sorting the keys gives
each row its place. All work goes to the caller's stream and to the `lanes` that it names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap import fp8
from overlap.a2a import Exchange, Format, Kind, Rows
from overlap.a2a.header import DISPATCH
from overlap.cuda import Plan, Stream, aligned
from overlap.errors import InputError
from overlap.runtime.engine import Engine
from overlap.runtime.exchange import own_picks
from overlap.runtime.passes import Call, Pass
from overlap.sm_partition import Lanes

#: Below this, the bits of an integer are those of a finite float.
_KEYS = 2**30
#: The bytes of the widest element that PyTorch copies at once.
_WIDE = 16


@dataclass(frozen=True, eq=False)
class Routing:
    """One dispatch, as the rank that has received it sees it."""

    call: Call
    #: [rows, top_k], counted from this rank's first expert. Other ranks' picks are -1, and weigh 0.
    ids: Tensor
    weights: Tensor
    #: [rows]: the rank that each is from.
    sources: Tensor
    #: How often each of this rank's experts is picked.
    picks: list[int]
    #: The tokens of the last hop that are read in place.
    own: Tensor
    #: The place of each row that has arrived, and then of each of those tokens.
    places: Tensor

    @property
    def rows(self) -> int:
        """How many this rank has got."""
        return len(self.places)

    @property
    def tokens(self) -> int:
        """How many it has sent."""
        return self.call.handle.tokens


def _bytes(part: Tensor) -> Tensor:
    flat = part.contiguous().view(-1) if part.numel() else part.new_empty(0)
    return flat.view(fp8.PACKED).view(len(part), part.shape[1] * part.itemsize)


def _columns(parts: Sequence[Tensor]) -> tuple[list[slice], int]:
    """Where each part's bytes lie in a packed row, and that row's width."""
    columns, width = [], 0
    for size in (part.shape[1] * part.itemsize for part in parts):
        columns.append(slice(width, width + size))
        width += size + -size % _WIDE
    return columns, width


def _pack(parts: Sequence[Tensor]) -> Tensor:
    """One tensor travels as it is, and several side by side, as bytes."""
    if len(parts) == 1:
        return aligned(parts[0])
    columns, width = _columns(parts)
    packed = parts[0].new_empty((len(parts[0]), width), dtype=fp8.PACKED)
    for part, place in zip(parts, columns, strict=True):
        packed[:, place] = _bytes(part)
    return packed


def _wide(rows: Tensor) -> Tensor:
    """The same bytes in fewer elements. The few SMs of a lane copy them several times as fast."""
    sizes = (rows.shape[1] * rows.itemsize, rows.stride(0) * rows.itemsize, rows.data_ptr())
    return rows if any(size % _WIDE for size in sizes) else rows.view(torch.complex128)


def _put(out: Tensor, places: Tensor, rows: Tensor) -> None:
    if len(places):
        wide = _wide(out), _wide(rows)
        out, rows = wide if wide[0].dtype == wide[1].dtype else (out, rows)
        out.index_copy_(0, places, rows)


def _unpack(routing: Routing, last: Exchange, parts: Sequence[Tensor], room: int) -> list[Tensor]:
    """Copy the rows out of the transport's memory to their places. The room after them is zero."""
    first, rows, failed = last.handle.rows, routing.rows, last.has_failed()
    pieces = [(routing.places[first:], last.tokens.x.index_select(0, routing.own))]
    if last.received is not None:
        pieces.append((routing.places[:first], last.received.x[:first]))
    results = [part.new_empty((max(rows, room), part.shape[1])) for part in parts]
    for result, columns in zip(results, _columns(parts)[0], strict=True):
        out = _bytes(result)
        for places, piece in pieces:
            _put(out, places, _bytes(piece)[:, columns])
        if room > rows:
            out[rows:].zero_()
        if failed is not None:  # with all bits set, a number is NaN in every format
            out[:rows, :4].masked_fill_(failed, -1)
    return results


def _sort(call: Call, last: Exchange) -> Routing:
    own, own_ids = own_picks(call, last)
    handle, top_k, ranks = last.handle, own_ids.shape[1] // 2, call.engine.transport.ranks
    assert last.tokens.weights is not None and handle.arrivals and handle.arrivals.by_expert
    ids, weights = own_ids[own], last.tokens.weights[own]
    if last.received is not None:
        came = last.received[: handle.rows]
        assert came.ids is not None and came.weights is not None
        ids, weights = torch.cat([came.ids, ids]), torch.cat([came.weights, weights])
    keys, order = weights.view(torch.int32)[:, top_k:].amax(1).sort()
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=own.device))
    ids = ids[order, :top_k].long()
    if (failed := last.has_failed()) is not None:  # the caller will use them as indices
        ids.masked_fill_(failed, -1)
    return Routing(
        call,
        ids,
        torch.where(ids >= 0, weights[order, :top_k], 0),
        (keys // (_KEYS // ranks)).clamp(0, ranks - 1).long(),
        [sum(chunks) // 2 for chunks in zip(*handle.arrivals.by_expert, strict=True)],
        own,
        places,
    )


def dispatch(
    engine: Engine,
    lanes: Lanes,
    parts: Sequence[Tensor],
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    room: int = 0,
    spare: int = 0,
) -> tuple[Routing, list[Tensor]]:
    """Send the `parts`, which have a row for each token.

    Each comes with `spare` rows of zeros after the real ones, or with more to fill the `room`.
    """
    engine.local_experts(num_experts)
    engine.check_picks(parts[0], ids, weights)
    transport, (count, top_k) = engine.transport, ids.shape
    if count > (each := _KEYS // transport.ranks):
        raise InputError(f"each of {transport.ranks} ranks can send {each} tokens, not {count}")
    first = transport.rank * each
    keys = torch.arange(first, first + count, dtype=torch.int32, device=engine.device)
    keyed = torch.cat([weights.float(), keys.view(torch.float32)[:, None].expand(-1, top_k)], 1)
    sent = Rows(_pack(parts), ids.long().repeat(1, 2), keyed.contiguous())
    engine.interleaver.go_last()
    with engine.running():
        row, this = Format.of(sent, 2 * top_k), Pass()
        call = Call.begin(engine, sent, row, layer=DISPATCH, experts=num_experts, grad=False)
        this.run(call, Kind.PLAN, sent, None, lanes)
        routing = _sort(call, this.exchange.last)
        return routing, _unpack(routing, this.exchange.last, parts, max(room, routing.rows + spare))


def dispatch_again(
    routing: Routing, lanes: Lanes, parts: Sequence[Tensor], room: int = 0
) -> list[Tensor]:
    """Send other rows the same way. The host waits for nothing."""
    if len(parts[0]) != routing.tokens:
        raise InputError(f"the handle is for {routing.tokens} tokens, but x has {len(parts[0])}")
    engine, sent, this = routing.call.engine, Rows(_pack(parts)), Pass()
    engine.interleaver.go_last()
    with engine.running():
        this.run(routing.call, Kind.BACKWARD_DISPATCH, sent, None, lanes)
        return _unpack(routing, this.exchange.last, parts, room)


class _CombinePass(Pass):
    """The reverse of `_unpack`, once the send buffer is free."""

    def __init__(self, routing: Routing, rows: Rows) -> None:
        self._routing, self._rows = routing, rows

    def lower_chunk(self, plan: Plan, stream: Stream, this: Any, chunk: int) -> None:
        plan.call(stream, _CombinePass._scatter, this)

    def _scatter(self) -> None:
        last, routing, parts = self.exchange.last, self._routing, self._rows.tensors()
        arrived, own = routing.places[: last.handle.rows], routing.places[last.handle.rows :]
        for sums, part in zip(last.sums.tensors(), parts, strict=True):
            _put(sums.zero_(), routing.own, part.index_select(0, own))
        if last.results is not None:
            for to, part in zip(last.results[: len(arrived)].tensors(), parts, strict=True):
                torch.index_select(part, 0, arrived, out=to)


def combine(
    routing: Routing, lanes: Lanes, x: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each token's sum of its rows, and of their `weights`. Rows after the last are not read."""
    engine, top_k = routing.call.engine, routing.ids.shape[1]
    if len(x) < routing.rows:
        raise InputError(f"dispatch brought {routing.rows} rows, but combine got {len(x)}")
    rows = Rows(aligned(x), None, None if weights is None else F.pad(weights.float(), (0, top_k)))
    this = _CombinePass(routing, rows)
    engine.interleaver.go_last()
    with engine.running():
        this.run(routing.call, Kind.FORWARD_COMBINE, None, Format.of(rows, 2 * top_k), lanes)
    sums = this.exchange.sums
    return sums.x, None if sums.weights is None else sums.weights[:, :top_k].contiguous()
