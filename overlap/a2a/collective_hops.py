"""Two hops, with a collective between the nodes. Its sizes come from the host."""

import warnings

from torch import Tensor

from overlap.a2a.collective import CollectiveHandle, CollectiveTransport
from overlap.a2a.counts import lowest_bad_id, refuse_bad_id
from overlap.a2a.handle import Handle, Request
from overlap.a2a.rows import Format, Rows
from overlap.a2a.transport import Hop
from overlap.a2a.two_hops import TwoHandles, TwoHops
from overlap.config import RuntimeConfig
from overlap.cuda import Stream
from overlap.sm_partition import Lanes


class CollectiveHops(TwoHops):
    """Over `host` a relay reads its own experts' rows in place, or they would cross PCIe twice."""

    outer: CollectiveTransport

    def __init__(
        self,
        members: list[int],
        rank: int,
        outer: CollectiveTransport,
        inner: Hop,
        order: list[int],
    ) -> None:
        super().__init__(members, rank, outer, inner, order)
        inner.to_self = not inner.staged

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:
        if config.capacity_factor and self.health.rank == 0:
            warnings.warn(
                "capacity_factor has no effect on two hops: NCCL needs the counts on the host. "
                "With network: kernels it has",
                stacklevel=2,
            )
        super().configure(config, lanes)

    def _across(self, request: Request, ids: Tensor) -> Request:
        tokens = Rows(request.tokens.x, ids, request.tokens.weights)
        return request._replace(tokens=tokens, by_expert=False, capacity_factor=None)

    def begin(self, request: Request) -> Handle:
        ids, picks = self._picks(request)
        outer = self.outer.begin(self._across(request, ids))
        return TwoHandles(
            request.header, len(ids), 1, [0, len(ids)], outer=outer, picks_sent=(ids, picks)
        )

    def agree(self, handle: Handle, request: Request) -> None:
        """The sizes and any bad id have come along their rails, and reach the rest in each node."""
        assert isinstance(handle, TwoHandles) and isinstance(handle.outer, CollectiveHandle)
        header, outer, (ids, picks) = request.header, handle.outer, handle.picks_sent
        node = self.inner.gather(request, self.outer.read_counts(outer))
        refuse_bad_id(*lowest_bad_id(one[1:] for one in node), header.experts)
        handle.most_tokens = max(tokens for tokens, _, _ in node)
        self.outer.place(outer, self._across(request, ids), handle.most_tokens)
        handle.chunks, handle.bounds, handle.sized = outer.chunks, outer.bounds, True

        assert outer.arrivals is not None and outer.traffic is not None
        inside = self._inside(request, outer.arrivals.starts)
        words = Format.of(Rows(picks), header.top_k)
        packed, arrived = self.outer.scratch(outer, words), words.empty(outer.rows, self.device)
        handle.picks_sent += (packed.x, arrived.x)
        request.stream.resolved().wait(Stream.current(self.device).record())
        for piece in range(outer.chunks):
            self.outer.send_piece(
                outer, piece, Rows(picks), packed, arrived, request.stream, header
            )
        self._unpack(arrived.x, self.outer.rank * inside.header.experts, inside)
        self.counters.add_pass(outer.traffic, words.bytes, 0)

        self._begin_inside(handle, inside)
        assert handle.inner is not None and handle.inside is not None
        self.inner.agree(handle.inner, handle.inside)
