"""What a runtime's calls have in common: lanes, launch plans, checks and failures."""

import os
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from overlap.a2a import Rows, Transport
from overlap.config import MAX_EXPERTS, RuntimeConfig
from overlap.cuda import Cache, Stream, aligned, capturing, driver, raise_if_stalled
from overlap.distributed import Group, Topology, world
from overlap.errors import ConfigError, DeviceError, ExchangeError, InputError, OverlapError
from overlap.runtime.automatic import Automatic, warn_of_a_small_budget
from overlap.schedulers import Interleaver, Program
from overlap.sm_partition import Lanes, Partition

#: For how many sets of settings the launch plans are kept. A search goes back and forth among some.
_SETTINGS_KEPT = 8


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
        self.device, self.device_type, self.mesh = device, device.type, mesh
        self.partition, self.topology = partition, topology
        peers = transport.health.peers
        self.ep_rank, self.ep_size = peers.index(group.rank), len(peers)
        self.closed, self._process = False, os.getpid()
        #: The ranks that hold the other layers of the model, if there are any.
        self.pipeline: DeviceMesh | None = None
        #: The modules whose gradients depend on our exchanges.
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        #: Inside `overlap.join`: hears of each call of a module's experts, with its x and its ids.
        self.joining: Callable[[nn.Module, Tensor, Tensor], None] | None = None
        #: The reasons for a fallback that have been warned of.
        self.warned: set[str] = set()
        #: Those in which the model's wrappers reduce, each with the name of its axis.
        self.process_groups: dict[ProcessGroup, str] = {}
        if mesh is not None:
            self.note_groups(mesh)
        self._layers = 0
        #: The turns that paired micro-batches take.
        self.interleaver = Interleaver()
        #: Both lanes on the caller's stream.
        self.inline = Lanes.inline(device)
        self.attach(transport, group, stage)
        self._adopt(config)
        self.automatic.divide()

    def attach(self, transport: Transport, group: Group, stage: Group) -> None:
        """Start afresh on these connections. The settings must be adopted next."""
        #: `group` is all ranks, and `stage` those that hold the same layers as this one.
        self.transport, self.group, self.stage = transport, group, stage
        #: Whether a backward exchange has begun since the last check that passed.
        self.ran_backward = False
        #: How many calls have begun. It numbers them alike on every rank.
        self.calls = 0
        self._by_settings = Cache[tuple[Automatic, Cache[Any], Cache[Program]]](_SETTINGS_KEPT)

    def _adopt(self, config: RuntimeConfig) -> None:
        self.config = config
        if not config.puts_by_kernels:
            warn_of_a_small_budget(self.transport, self.partition.lanes)
        self.overlaps = self.transport.ranks > 1 and config.schedule != "serial"
        #: Whether micro-batches may be paired.
        self.pairs = self.overlaps and config.schedule == "paired"
        #: What `auto` has chosen, each kind of layer's `LayerSpec`, and the lowered passes.
        self.automatic, self.specs, self.programs = self._by_settings.get(
            config,
            lambda: (
                Automatic(config, self.transport, self.topology, self.partition, self.overlaps),
                Cache[Any](),
                Cache[Program](),
            ),
        )

    def configure(self, config: RuntimeConfig) -> None:
        """Run later passes with settings on which all ranks have agreed. The lanes are idle."""
        with driver.context(self.device):
            self.partition.configure(config.partition, config.comm_sms)
            self.transport.configure(config, self.partition.lanes)
        self._adopt(config)
        self.automatic.divide()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same runtime."""
        return self

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a runtime, and so a model that uses one, cannot be pickled: use save_checkpoint"
        )

    @property
    def forked(self) -> bool:
        """Whether this is a forked child, which has the weights but not the runtime's buffers."""
        return os.getpid() != self._process

    @property
    def lanes(self) -> Lanes:
        """With nothing to overlap, each kernel gets every SM."""
        if self.transport.ranks == 1:
            return self.inline
        return self.partition.lanes if self.overlaps else self.partition.whole

    @property
    def confines_dense(self) -> bool:
        """Whether paired micro-batches keep all other layers on the compute SMs.

        A dense kernel that has the comm SMs holds up each launch there. That costs more than it
        gains where the link is slow.
        """
        asked = self.config.confine_dense
        wanted = self.transport.name != "peer" if asked == "auto" else asked
        return wanted and self.device.type == "cuda" and self.partition.mode != "off"

    def note_groups(self, mesh: DeviceMesh) -> None:
        """Add a mesh's to `process_groups`."""
        for axis in world.other_axes(mesh):
            self.process_groups.setdefault(mesh.get_group(axis), axis)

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
        if self.forked:
            return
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

    def running(self) -> "_Running":
        """Surrounds each pass. An error in one leaves the ranks out of step for good."""
        if self.closed:
            raise OverlapError("this runtime is closed")
        self.raise_if_failed()
        return _Running(self)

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
        if type(x) is DTensor:
            raise InputError(f"{name} must be a plain tensor here, not a DTensor")
        if x.device != self.device:
            raise InputError(f"{name} is on {x.device}, but the runtime is on {self.device}")
        if x.dtype not in self.transport.ops.dtypes:
            choices = ", ".join(map(str, self.transport.ops.dtypes))
            raise InputError(f"{name} is {x.dtype}, but must be one of {choices}")
        return aligned(x)

    def check_picks(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> None:
        """Raise unless they fit the rows of `x`."""
        for name, picks in (("topk_ids", topk_ids), ("topk_weights", topk_weights)):
            if not isinstance(picks, Tensor) or picks.dim() != 2 or picks.shape[0] != x.shape[0]:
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

    def checked(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """Check a call's arguments. Returns `x`, laid out as the kernels need it."""
        x = self.rows(x, "x")
        self.check_picks(x, topk_ids, topk_weights)
        if type(topk_ids) is DTensor or type(topk_weights) is DTensor:
            raise InputError("x is a plain tensor, so topk_ids and topk_weights must be too")
        return x

    def tokens(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Rows:
        """Check a call's arguments, and convert them to what is sent."""
        return as_sent(self.checked(x, topk_ids, topk_weights), topk_ids, topk_weights)


def as_sent(x: Tensor, ids: Tensor, weights: Tensor, widens: bool = True) -> Rows:
    """Checked arguments, converted differentiably. Unless it `widens`, weights keep their dtype."""
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    ids = ids if ids.dtype is torch.int64 else ids.long()
    weights = weights.to(wide) if widens and weights.dtype is not wide else weights
    return Rows(x, aligned(ids), aligned(weights))


class _Running:
    """Turns autocast off, since a pass has its dtypes, and tells the other ranks of an error."""

    __slots__ = ("_casts", "_engine")

    def __init__(self, engine: Engine) -> None:
        self._engine, self._casts = engine, torch.is_autocast_enabled(engine.device_type)

    def __enter__(self) -> None:
        if self._casts:
            torch.set_autocast_enabled(self._engine.device.type, False)

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        engine = self._engine
        if self._casts:
            torch.set_autocast_enabled(engine.device.type, True)
        engine.interleaver.resume()
        if error is not None and not isinstance(error, InputError):
            engine.give_up(error)


def refuse_second_derivative() -> None:
    """First in each backward pass. `once_differentiable` would often leave terms out in silence."""
    if torch.is_grad_enabled():
        raise InputError("the experts have no second derivative: create_graph=True is refused")


def _describe(value: object) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__
