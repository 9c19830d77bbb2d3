"""What a runtime's calls have in common: planning, lanes, schedules and failures."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from overlap import schedulers
from overlap.a2a import (
    Combine,
    Dispatch,
    Exchange,
    Format,
    Plan,
    Request,
    Rows,
    Tag,
    Transport,
)
from overlap.config import MAX_EXPERTS, RuntimeConfig
from overlap.cuda import Stream, aligned, capturing, driver, raise_if_stalled
from overlap.distributed import Group, Topology
from overlap.errors import ConfigError, DeviceError, ExchangeError, InputError, OverlapError
from overlap.runtime.automatic import Automatic, Choice
from overlap.runtime.codec import Codec
from overlap.schedulers import costs
from overlap.sm_partition import Lanes, Partition

_ONE_CHUNK = Choice()


class Engine:
    """The working part of a `Runtime`, and the package's way to what users need not see."""

    def __init__(
        self,
        config: RuntimeConfig,
        device: torch.device,
        partition: Partition,
        transport: Transport,
        group: Group,
        stage: Group,
        topology: Topology,
        mesh: DeviceMesh | None,
    ) -> None:
        #: All ranks; those that hold the same layers as this one; and where they all are.
        self.group, self.stage, self.topology = group, stage, topology
        self.config, self.device, self.mesh = config, device, mesh
        peers = transport.health.peers
        self.ep_rank, self.ep_size = peers.index(group.rank), len(peers)
        self.partition, self.transport = partition, transport
        self.closed = False
        #: The ranks that hold the other layers of the model, if there are any.
        self.pipeline: DeviceMesh | None = None
        #: The modules whose gradients depend on our exchanges.
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: Whether a backward exchange has begun since the last check that passed.
        self.ran_backward = False
        self._layers = self._calls = 0
        self._overlaps = transport.ranks > 1 and config.schedule != "serial"
        #: Whether micro-batches may be paired, and the turns that they then take.
        self.pairs = self._overlaps and config.schedule == "paired"
        self.turns = schedulers.Interleaver()
        self.automatic = Automatic(config, transport, partition)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same runtime."""
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a runtime, and so a model that uses one, cannot be pickled: use save_checkpoint"
        )

    @property
    def lanes(self) -> Lanes:
        """With nothing to overlap, each kernel gets every SM."""
        if self.transport.ranks == 1:
            return Lanes.inline(self.device)
        return self.partition.lanes if self._overlaps else self.partition.whole

    def choose(self, layer: costs.Layer, tokens: int) -> Choice:
        """How to run a layer's call."""
        return self.automatic.choose(layer, tokens) if self._overlaps else _ONE_CHUNK

    def lanes_for(self, choice: Choice, tokens: Rows) -> Lanes:
        """Streams cost the host time, so a pass that runs alone gets them only if it needs them."""
        if self.turns.paired or not choice.alone:
            return self.lanes
        transport = self.transport
        both_ways = transport.pieces > 1 and tokens.x.nbytes >= 2 * transport.least_piece_bytes
        return self.partition.whole if both_ways else Lanes.inline(self.device)

    @property
    def confines_dense(self) -> bool:
        """Whether paired micro-batches keep all other layers on the compute SMs.

        A dense kernel that has the comm SMs holds up each launch there. That costs more than it
        gains where the link is slow.
        """
        asked = self.config.confine_dense
        wanted = self.transport.name != "peer" if asked == "auto" else asked
        return wanted and self.device.type == "cuda" and self.config.partition != "off"

    def schedule(
        self, call: "Call", *, backward: bool, shared: bool, weight_grads: bool
    ) -> schedulers.Schedule:
        """The schedule of a layer's pass."""
        chunks, extras = len(call.plan.chunks), {"shared": shared, "weight_grads": weight_grads}
        if self.turns.paired:
            schedulers.pair(chunks, shared=shared)  # checks the two sides together
            return schedulers.side(chunks, backward=backward, **extras)
        if chunks > 1 or (self._overlaps and not call.choice.alone):
            return schedulers.chunked(chunks, **extras)
        return schedulers.serial(**extras)

    def number_layer(self) -> int:
        """A new layer's number, the same on every rank."""
        self._layers += 1
        return self._layers - 1

    def local_experts(self, experts: int) -> int:
        """How many of a layer's experts each rank holds."""
        ranks = self.transport.ranks
        if not 1 <= experts <= MAX_EXPERTS:
            raise ConfigError(f"num_experts must be from 1 to {MAX_EXPERTS}, not {experts}")
        if experts % ranks:
            raise ConfigError(f"{experts} experts cannot be divided evenly among {ranks} ranks")
        return experts // ranks

    def raise_if_failed(self) -> None:
        """Raise a failure that is known already."""
        self.transport.raise_if_failed()
        raise_if_stalled(self.device)

    def check(self) -> None:
        """Wait for the lanes, and raise what has failed there."""
        if capturing(self.device):
            raise OverlapError(
                "an optimizer step, a save and runtime.check() wait for the GPU to see that no "
                "exchange has failed, so they must stay outside a CUDA graph"
            )
        self.partition.synchronize()
        Stream.current(self.device).synchronize()  # a single rank's work, and a graph's
        self.transport.health.refresh()
        self.raise_if_failed()
        self.ran_backward = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds each exchange. An error in one leaves the ranks out of step for good."""
        if self.closed:
            raise OverlapError("this runtime is closed")
        self.raise_if_failed()
        kind = self.device.type
        casts = torch.is_autocast_enabled(kind)
        try:
            with (
                driver.context(self.device),
                torch.autocast(kind, enabled=False) if casts else nullcontext(),
            ):
                yield
        except InputError:
            raise
        except BaseException as error:
            self.give_up(error)
            raise

    def give_up(self, error: BaseException, where: str = "") -> None:
        """Tell every rank that this one will not come to the next exchange."""
        health = self.transport.health
        if self.transport.ranks > 1 or health.ranks > 1:
            shared = isinstance(error, ExchangeError | DeviceError)
            health.fail(str(error) if shared else f"rank {health.rank} raised {error!r}{where}")

    def rows(self, x: Tensor, name: str) -> Tensor:
        """Check a [rows, hidden] argument, and lay it out as the kernels need it."""
        if not isinstance(x, Tensor) or x.dim() != 2 or x.shape[1] == 0:
            raise InputError(f"{name} must be a tensor of [rows, hidden], not {_describe(x)}")
        if x.device != self.device:
            raise InputError(f"{name} is on {x.device}, but the runtime is on {self.device}")
        if x.dtype not in self.transport.ops.dtypes:
            choices = ", ".join(map(str, self.transport.ops.dtypes))
            raise InputError(f"{name} is {x.dtype}, but must be one of {choices}")
        return aligned(x)

    def tokens(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Rows:
        """Check a call's arguments, and convert them, differentiably, to what is sent."""
        x = self.rows(x, "x")
        for name, picks in (("topk_ids", topk_ids), ("topk_weights", topk_weights)):
            if not isinstance(picks, Tensor) or picks.dim() != 2 or picks.shape[0] != len(x):
                raise InputError(f"{name} must be [{len(x)}, top_k], not {_describe(picks)}")
            if picks.device != self.device:
                raise InputError(f"{name} is on {picks.device}, but x is on {self.device}")
        if topk_ids.shape != topk_weights.shape or topk_ids.shape[1] == 0:
            raise InputError(
                "topk_ids and topk_weights must have the same number of picks, at least one, not "
                f"{topk_ids.shape[1]} and {topk_weights.shape[1]}"
            )
        if topk_ids.is_floating_point() or topk_ids.dtype == torch.bool:
            raise InputError(f"topk_ids must be integers, not {topk_ids.dtype}")
        if not topk_weights.is_floating_point():
            raise InputError(f"topk_weights must be floats, not {topk_weights.dtype}")
        wide = torch.promote_types(x.dtype, torch.float32)
        return Rows(x, topk_ids.long().contiguous(), topk_weights.to(wide).contiguous())

    def plan(
        self,
        tokens: Rows,
        *,
        layer: int,
        experts: int,
        grad: bool,
        choice: Choice = _ONE_CHUNK,
        counts: bool = True,
        fp8_experts: bool = False,
        stream: Stream | None = None,
    ) -> "Call":
        """Begin a call: agree with the other ranks on who sends what. Its dispatch must follow."""
        assert tokens.ids is not None
        packs = self.config.packs_rows(fp8_experts)
        if (packs or fp8_experts) and tokens.x.dtype == torch.float64:
            raise InputError("FP8 takes rows of bf16, fp16 or fp32, not torch.float64")
        factor = self.config.capacity_factor if layer >= 0 else None
        in_graph = capturing(self.device)
        if in_graph and (counts or not factor or not self.transport.plans_ahead):
            raise InputError(
                "this call waits for the GPU, so a CUDA graph cannot capture it. That needs "
                "capacity_factor, the fused experts, and one rank or the peer or host transport"
            )
        self.transport.health.captured |= in_graph
        codec = Codec(packs, fp8_experts, self.config.kernels)
        row = Format.of(tokens, tokens.ids.shape[1])  # unpacked: several widths pack alike
        with self.running():
            tokens = replace(tokens, x=codec.depart(tokens.x))
            if stream is not None:
                stream.wait(Stream.current(self.device).record())
            self.turns.take("plan")
            self._calls += 1
            tag = Tag.first(layer, self._calls, grad, experts, row)
            self.transport.health.begin(tag)
            stream = stream or Stream.current(self.device)
            meanwhile = self.turns.give_way if self.turns.paired else None
            trace, lanes = schedulers.tracing.current, self.lanes_for(choice, tokens)
            sends_early = meanwhile is None and self.transport.ranks > 1
            try:
                with trace.plan(lanes) if trace and sends_early else nullcontext():
                    plan = self.transport.plan(
                        Request(
                            tokens,
                            tag,
                            choice.chunks,
                            stream,
                            lanes,
                            counts,
                            meanwhile,
                            factor,
                            choice.most_chunks,
                        )
                    )
            finally:
                self.turns.release("plan")
        return Call(self, plan, tag, codec, choice, lanes if sends_early else None, tokens.x)


@dataclass
class Call:
    """A planned call. Its exchanges, forward and backward, start here."""

    engine: Engine
    plan: Plan
    tag: Tag
    codec: Codec
    choice: Choice
    #: Those on which the plan may have begun the first dispatch.
    _planned_lanes: Lanes | None
    #: The rows of the first dispatch, until it begins. The plan may have sent some already.
    _planned: Tensor | None

    def lanes(self, tokens: Rows) -> Lanes:
        """Those of the next pass."""
        planned, self._planned_lanes = self._planned_lanes, None
        return planned or self.engine.lanes_for(self.choice, tokens)

    def dispatch(self, kind: Exchange, lanes: Lanes, tokens: Rows) -> Dispatch:
        """Begin to send `tokens` to their experts."""
        self.engine.ran_backward |= kind is Exchange.BACKWARD_DISPATCH
        planned, self._planned = self._planned, None
        tokens = replace(tokens, x=self.codec.depart(tokens.x) if planned is None else planned)
        tag = self.tag.then(kind, Format.of(tokens, self.plan.top_k))
        self.engine.transport.health.begin(tag)
        return self.engine.transport.dispatch(self.plan, lanes, tokens, tag)

    def combine(self, kind: Exchange, lanes: Lanes, like: Tensor) -> Combine:
        """Begin to sum rows like those of `like`; in a backward pass, their weights too."""
        backward = kind is Exchange.BACKWARD_COMBINE
        self.engine.ran_backward |= backward
        row = Format(like.dtype, like.shape[1], self.plan.top_k, weights=backward)
        tag = self.tag.then(kind, row)
        self.engine.transport.health.begin(tag)
        return self.engine.transport.combine(self.plan, lanes, row, tag)


def refuse_second_derivative() -> None:
    """First in each backward pass. `once_differentiable` would often leave terms out in silence."""
    if torch.is_grad_enabled():
        raise InputError("the experts have no second derivative: create_graph=True is refused")


def _describe(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
