"""What a transport is asked for, what it remembers of a call, and what it holds for one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.a2a.counters import Traffic
from overlap.a2a.counts import Arrivals, Cut, capacity_of
from overlap.a2a.forecast import Room
from overlap.a2a.header import Header
from overlap.a2a.rows import Format, Rows
from overlap.a2a.runs import Runs
from overlap.cuda import Stream
from overlap.sm_partition import Lanes


class Levelling(NamedTuple):
    """What a call asks of the spare slots."""

    slots: int
    #: A copy must take this many picks off its owner.
    least_picks: int
    #: Stands for the experts' tensors, which must be alike on all ranks.
    form: int


class Request(NamedTuple):
    """A call that is to be routed."""

    header: Header
    #: As they will be sent, with int64 ids.
    tokens: Rows
    #: From the tokens of the rank that has most, gives each chunk's share of a rank's tokens.
    shares_for: Callable[[int], tuple[int, ...]]
    #: A collective makes its chunks even, and needs a multiple of their number beforehand.
    most_chunks: int
    #: Where the counting runs.
    stream: Stream
    channel: int = 0
    #: Whether the host must know how often each expert is picked.
    by_expert: bool = False
    #: A rank holds this many times the mean number of picks; None is as many as come.
    capacity_factor: float | None = None
    #: If all ranks have at most this many picks, each makes room for all, and waits for no count.
    few_picks: int = -1
    #: The first token of each chunk, and then their number. It goes before the shares.
    bounds: list[int] | None = None
    #: Whether the caller can repeat the call. Its room may then be a forecast.
    repeatable: bool = False
    levelling: Levelling | None = None
    #: The picks that the `capacity_factor` comes to, if the `tokens` include padding.
    capacity: int = 0
    #: A rank holds so many picks whatever the factor.
    least_capacity: int = 0

    def capacity_for(self, tokens: Sequence[int]) -> int:
        """Under its `capacity_factor`, when the ranks bring these."""
        assert self.capacity_factor is not None
        sizes = (self.header.top_k, self.least_capacity)
        return self.capacity or capacity_of(self.capacity_factor, tokens, *sizes)


@dataclass(slots=True)
class Counting:
    """The tensors and numbers of `Ops.count` and `Ops.place`, which a call's first pass runs."""

    cut: Cut
    ids: Tensor
    bounds: list[int]
    layer: int
    #: This rank's records, [ranks, pieces, width]; None if nobody reads them.
    counts: Tensor | None
    tallies: Tensor | None = None
    scratch: Tensor | None = None
    #: The number by which ranks tell this call's counts from another's.
    stamp: int = 0
    #: The rows that every rank can receive, and under a `capacity_factor` the picks.
    room: int = 2**31 - 1
    capacity: int = 0
    #: Once the host has read the counts: a rank that has a bad id, and that id or 0.
    bad_id: tuple[int, int] = (0, 0)

    def allocate_tallies(self) -> None:
        """Make the scratch of a counting in several blocks."""
        cut = self.cut
        self.tallies = self.ids.new_empty(cut.ranks * cut.pieces * cut.blocks_each * cut.width)

    def allocate(self) -> Tensor:
        """Make the kernels' scratch, and return room for the routes."""
        cut, like = self.cut, self.ids
        if cut.blocks_each > 1:
            self.allocate_tallies()
        self.scratch = like.new_empty(2 * cut.pieces * cut.ranks, dtype=torch.int32)
        return like.new_empty((like.shape[0], cut.fanout, 2), dtype=torch.int32)


@dataclass(slots=True)
class Handle:
    """One call's routing. All its passes, forward and backward, follow it."""

    header: Header
    #: The tokens of the rank that has most.
    most_tokens: int
    chunks: int
    #: This rank's first token of each piece, and then their number.
    bounds: list[int]
    #: [tokens, fanout, 2]: each token's ranks, in order, each with its row there.
    routes: Tensor | None = None
    #: On the device: where each piece's received rows start, and then where the last one's end.
    starts: Tensor | None = None
    #: Until the first pass has ended.
    counting: Counting | None = None
    #: Whether the next four are known: the room that a pass makes, which may exceed the need.
    sized: bool = False
    rows: int = 0
    picks: int = 0
    chunk_picks: int = 0
    #: The `rows` of the rank that has most. All know it, and so grow their buffers together.
    most_rows: int = 0
    #: If the host has read the counts.
    arrivals: Arrivals | None = None
    traffic: Traffic | None = None
    #: The picks for this rank's experts, if the host has read them and the hop ends there.
    computed: int = 0
    #: If the copy engines move the rows. The `routes` then lead into this rank's packed rows.
    runs: Runs | None = None
    #: If its room is, or might have been, a forecast: the tokens of all ranks.
    all_tokens: int = 0
    #: That forecast. Once the first pass has ended, the sizes above are the call's own.
    forecast: Room | None = None
    #: Whether it fell short on any rank. The results are then void, and all repeat the call.
    overflowed: bool = False
    #: Until the first pass has ended: the ids that it sends, if they are not the caller's.
    ids: Tensor | None = None
    #: If the call has spare experts: its `spares.Placement`.
    placement: Any = None

    @property
    def tokens(self) -> int:
        """How many this rank has."""
        return self.bounds[-1]

    @property
    def pieces(self) -> int:
        """In all chunks."""
        return len(self.bounds) - 1

    def fit(self, arrivals: Arrivals) -> None:
        """Make the room what the counts say."""
        self.rows, self.picks = arrivals.starts[-1], sum(arrivals.picks)
        self.arrivals, self.chunk_picks, self.sized = arrivals, max(arrivals.picks), True


class Spec(NamedTuple):
    """All that lowering may know of a pass."""

    #: What goes to the experts' ranks and what comes back. A pass may have only one of them.
    out: Format | None
    back: Format | None
    experts: int
    chunks: int
    pieces_each: int
    #: The bucket of a rank's tokens. It only sizes grids.
    tokens: int
    channel: int
    #: In a call's first pass, which places the rows: how, and whether under a `capacity_factor`.
    cut: Cut | None
    capacity: bool
    #: Whether it is being captured in a CUDA graph.
    captured: bool
    by_copy_engines: bool = False

    def pieces_of(self, chunk: int) -> range:
        """The numbers of a chunk's pieces."""
        return range(chunk * self.pieces_each, (chunk + 1) * self.pieces_each)


class Exchange:
    """One pass's tensors. It must live until the caller's stream has waited for the pass.

    The experts read `tokens` and `received`, and write `sums` and `results`. The combine then adds
    the other ranks' results to `sums`. Only `tokens` is there before `Transport.allocate`.
    """

    tokens: Rows
    received: Rows | None = None
    results: Rows | None = None
    sums: Rows
    #: Where the `sums` have to lie, if the hop before this one has a place for them.
    sums_at: Rows | None = None

    def __init__(self, handle: Handle, header: Header, spec: Spec, lanes: Lanes) -> None:
        self.handle, self.header, self.spec, self.lanes = handle, header, spec, lanes

    @property
    def last(self) -> "Exchange":
        """The hop that ends at the experts."""
        return self

    def has_failed(self) -> Tensor | None:
        """On the device, where fewer rows have then arrived than the host has counted."""
        starts = self.handle.starts
        return None if self.received is None or starts is None else starts[-1] != self.handle.rows
