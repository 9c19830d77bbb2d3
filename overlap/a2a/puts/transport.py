"""Two hops with no host between them: the hosts agree on sizes, and never on the routing."""

from overlap.a2a.counts import lowest_bad_id, refuse_bad_id
from overlap.a2a.handle import Exchange, Handle, Request
from overlap.a2a.puts.hop import PutHandle, PutHop
from overlap.a2a.rows import Rows
from overlap.a2a.transport import Hop
from overlap.a2a.two_hops import TwoHandles, TwoHops
from overlap.config import RuntimeConfig
from overlap.sm_partition import Lanes


class KernelHops(TwoHops):
    """The inner hop's tokens are the relay's slots, whose unused rows have no picks."""

    outer: PutHop

    def __init__(
        self, members: list[int], rank: int, outer: PutHop, inner: Hop, order: list[int]
    ) -> None:
        super().__init__(members, rank, outer, inner, order)
        self.capturable = inner.capturable

    @property
    def has_movers(self) -> bool:
        """The copy engines would need the counts on the host before a row is forwarded."""
        return False

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        super().configure(config.model_copy(update={"mover": "sms"}), lanes)

    def begin(self, request: Request) -> Handle:
        header, factor, (ids, picks) = request.header, request.capacity_factor, self._picks(request)
        first = self.outer.begin(request._replace(tokens=Rows(picks, ids)))
        size = self.outer.ranks * first.slot_rows
        inside = self._inside(request, [chunk * size for chunk in range(first.chunks + 1)])
        if factor:
            everyone = [first.group_tokens, *[0] * (self.ranks - 1)]
            capacity = max(1, request.capacity_for(everyone))
            inside = inside._replace(capacity_factor=factor, capacity=capacity)
        assert first.words is not None
        self._unpack(first.words, 0, inside)
        handle = TwoHandles(
            header, first.most_tokens, first.chunks, first.bounds, sized=True, outer=first,
            picks_sent=(ids, picks),
        )  # fmt: skip
        self._begin_inside(handle, inside)
        first.placed = request.stream.resolved().record()
        return handle

    def agree(self, handle: Handle, request: Request) -> None:
        assert isinstance(handle, TwoHandles) and handle.inner and handle.inside
        self.inner.agree(handle.inner, handle.inside)

    def finish(self, exchange: Exchange) -> None:
        """A bad id has come along its rail, and now reaches the rest of each node.

        Such picks were left out, so the ranks are still in step.
        """
        handle = exchange.handle
        assert isinstance(handle, TwoHandles) and isinstance(handle.outer, PutHandle)
        inside, first = handle.inside, handle.outer
        if inside is None or first.records is None:
            super().finish(exchange)
            return
        on_the_rail = self.outer.read_counts(first)
        super().finish(exchange)
        rank, bad_id = lowest_bad_id(self.inner.gather(inside, on_the_rail))
        refuse_bad_id(rank, bad_id, handle.header.experts)
