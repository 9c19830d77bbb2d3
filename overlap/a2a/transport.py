"""The interface that all transports share.

A call goes `begin`, `agree`, and then for each pass `open`, `allocate` and `finish`. The pass's
work is a launch plan, to which a `Lowering` has added the transport's part. Ranks do all this in
one order, and that order also works when each launch runs to its end before the next: so no way
of sharing hardware queues can deadlock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from overlap.a2a.counters import Counters
from overlap.a2a.faults import NO_RECORD
from overlap.a2a.handle import Exchange, Handle, Request, Spec
from overlap.a2a.header import DISPATCH, Header
from overlap.a2a.link import Link
from overlap.a2a.ops import Ops
from overlap.a2a.rows import Format, Rows
from overlap.config import RuntimeConfig
from overlap.cuda import Plan, Stream, bucket, capturing
from overlap.distributed import Health
from overlap.errors import ConfigError
from overlap.sm_partition import Lanes


class Lowering:
    """Adds a transport's part of one pass to launch plans. `this` is a `Ref` of its `Exchange`.

    Each method is called once for each chunk, in the chunks' order. As it is, it moves nothing.
    """

    def __init__(self, spec: Spec, lanes: Lanes, this: Any) -> None:
        self.spec, self.lanes, self.this = spec, lanes, this
        #: Where rows leave, and where the combine sums them.
        self.sending: Stream = lanes.comm
        self.summing: Stream = lanes.comm

    def send(self, plan: Plan, chunk: int) -> None:
        """On the comm lane: push the tokens to the other ranks. It runs before `allocate`."""

    def hand_over(self, plan: Plan, chunk: int, stream: Stream) -> None:
        """As the first of two hops: hold the second's `stream` back until the rows have come."""
        plan.follow(stream, self.sending)

    def receive(self, plan: Plan, chunk: int) -> None:
        """On the comm lane: fetch the rows, if they have stopped half way."""

    def acquire(self, plan: Plan, chunk: int) -> None:
        """On the compute lane, before the experts read the received rows."""

    def publish(self, plan: Plan, chunk: int) -> None:
        """On the compute lane, after they have written their results."""

    def combine(self, plan: Plan, chunk: int) -> None:
        """On the comm lane: add the other ranks' results to this rank's tokens."""


class Transport(ABC):
    """Moves rows between ranks. It allocates on the caller's stream."""

    name: str
    #: Whether rows stop half way in host memory, so that it sends and receives at once.
    staged = False
    #: Whether a call of a fixed capacity needs no count on the host, so that a graph can hold it.
    capturable = False
    #: Whether the counts cross on the request's stream, by a collective or by puts, and not in
    #: shared memory. The chunks are then even.
    counts_by_collective = False
    #: Under `spare_experts`: the `Spares` that begin its calls.
    spares: Any = None

    def __init__(
        self,
        ops: Ops,
        device: torch.device,
        health: Health,
        members: Sequence[int],
        rank: int,
        counters: Counters,
    ) -> None:
        self.ops, self.device, self.health, self.counters = ops, device, health, counters
        #: The ranks' numbers in the world.
        self.members = list(members)
        self.rank, self.ranks = rank, len(members)
        #: This rank's place in the hop that ends at the experts.
        self.last_rank = rank
        #: Why this transport was chosen.
        self.reason = ""

    @property
    def link(self) -> Link | None:
        """What is known of the link inside a node, if ranks share memory over it."""
        return None

    @property
    def last_hop(self) -> "Transport":
        """The one that ends at the experts."""
        return self

    @property
    def has_movers(self) -> bool:
        """Whether the copy engines can carry its rows too."""
        return self.link is not None

    def require_mover(self, config: RuntimeConfig) -> None:
        """Raise if rows would have to move in another way than the one asked for."""
        if config.mover == "copy_engines" and not self.has_movers and self.ranks > 1:
            raise ConfigError(
                "mover copy_engines needs the peer or the host transport, and across nodes "
                f"network: nccl, but the transport is {self.name}: {self.reason}"
            )

    def configure(self, config: RuntimeConfig, lanes: Lanes) -> None:  # noqa: B027
        """Take over new settings, on all ranks together. The lanes are idle."""

    @abstractmethod
    def begin(self, request: Request) -> Handle:
        """Start to route a call. It waits for no GPU."""

    def agree(self, handle: Handle, request: Request) -> None:  # noqa: B027
        """Wait for what the host must know before any row can leave."""

    def open(
        self,
        handle: Handle,
        header: Header,
        tokens: Rows | None,
        back: Format | None,
        lanes: Lanes,
        channel: int,
    ) -> Exchange:
        """Begin a pass that sends `tokens`, and brings rows of the format `back` home."""
        counting = handle.counting
        spec = Spec(
            None if tokens is None else Format.of(tokens, header.top_k),
            back,
            header.experts,
            handle.chunks,
            handle.pieces // handle.chunks,
            bucket(handle.most_tokens),
            channel,
            counting.cut if counting else None,
            bool(counting and counting.capacity),
            capturing(self.device),
            handle.runs is not None,
        )
        exchange = self._exchange(handle, header, spec, lanes)
        if tokens is not None:
            ids = handle.ids
            exchange.tokens = tokens if ids is None else Rows(tokens.x, ids, tokens.weights)
        return exchange

    _exchange: type[Exchange] = Exchange

    @abstractmethod
    def allocate(self, exchange: Exchange, send_again: Callable[[], None]) -> None:
        """Make the pass's other tensors. If the handle is not `sized`, wait for the counts first.

        Should those show that the rows did not fit, it makes room and calls `send_again`.
        """

    def finish(self, exchange: Exchange) -> None:
        """The pass is queued. A call's first pass raises here for a bad id, at the latest."""
        handle, spec = exchange.handle, exchange.spec
        handle.counting = handle.ids = None
        if handle.traffic is not None and not handle.overflowed:  # a capacity's is not known
            out, back = spec.out.bytes if spec.out else 0, spec.back.bytes if spec.back else 0
            self.counters.add_pass(handle.traffic, out, back)
            if spec.cut is not None and handle.header.layer != DISPATCH:
                self.counters.picks_computed += handle.computed

    @abstractmethod
    def lowering(self, exchange: Exchange, this: Any) -> Lowering:
        """For passes like this one. It may use only what `key` gives, and the lanes."""

    def key(self, exchange: Exchange) -> Any:
        """Equal for passes that can share a plan."""
        return exchange.spec

    def sends_and_receives_at_once(self, handle: Handle) -> bool:
        """Whether even a pass that overlaps nothing else gains by a stream for each direction."""
        return False

    def look(self) -> None:  # noqa: B027
        """Tell `health` what this transport knows to have failed. Does not wait."""

    def raise_if_failed(self) -> None:
        """Raise the first failure that is known so far."""
        self.look()
        self.health.raise_if_failed()


class Hop(Transport):
    """A transport in which a row goes straight to its rank."""

    #: Whether a rank's own tokens are delivered like any others, and not read in place.
    to_self = False
    #: Whether its tokens arrive from another hop, a chunk at a time.
    is_second = False
    #: Where kernels report a fault, if it is `capturable`.
    errors = NO_RECORD

    @abstractmethod
    def gather(self, request: Request, numbers: Sequence[int]) -> Sequence[Sequence[int]]:
        """Every rank's few numbers, on the host."""

    @abstractmethod
    def close(self) -> None:
        """Free what the transport holds. The lanes are idle. Needs no other rank to take part."""
