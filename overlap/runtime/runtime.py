"""The object that owns the groups, the partition and the buffers."""

import atexit
import os
import weakref
from contextlib import ExitStack
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from overlap import config_file
from overlap.a2a import Connector, slowest, why_one_hop
from overlap.config import RuntimeConfig
from overlap.cuda import driver
from overlap.distributed import Group, Health, Seat, Topology, rendezvous, world
from overlap.errors import ConfigError
from overlap.runtime import exchange, guard, own_experts, sharding
from overlap.runtime.engine import Engine
from overlap.runtime.exchange import Dispatched
from overlap.sm_partition import Partition


class Runtime:
    """Splits the GPU, connects the ranks, and runs the exchanges of the layers that use it.

    It joins the process group that exists, else starts one from the launcher's environment, else
    is a single rank. Every rank must create it, with the same settings.

    Args:
        mesh: A `DeviceMesh` of all ranks, with an axis named `ep`, at most one of replicas, and
            for a pipeline one named `pp`.
        **settings: The keys of the YAML `runtime:` section, such as `comm_sms`.
            See docs/configuration.md.

    Attributes:
        config: The settings, with their defaults.
        device: Where this rank's layers and inputs live.
        rank, world_size: Of the real ranks. A mirrored rank is 0 of 1.
        ep_rank, ep_size: The same, among the ranks that share one copy of the experts.
        pp_rank, pp_size: The same, along a pipeline.
        mesh: The ranks, on the axes `dp` and `ep`, after `pp` in a pipeline; None for a single one.
        partition: The SMs that were asked for and granted.
        transport: Its `name`, and the `reason` why it was chosen.
        counters: This rank's `bytes_sent` and `bytes_received` by link, and `seconds_waited`.
        engine: Internal, like any other member that docs/api.md does not list.
    """

    def __init__(self, *, mesh: DeviceMesh | None = None, **settings: Any) -> None:
        self.config = config = RuntimeConfig.parse(settings)
        self.device = device = world.choose_device(config.device)
        if device.type == "cuda" and config.kernels != "torch":
            driver.check_extra()
        world.join(device, config.timeout)
        with driver.context(device), ExitStack() as cleanup:
            self.engine = self._connect(mesh, cleanup)
            cleanup.callback(self.transport.health.close)  # early, so that nobody waits for us
            cleanup.callback(self.partition.synchronize)
            cleanup.callback(self.engine.interleaver.close)
            if self.mesh is not None and self.pp_size > 1:
                self.engine.pipeline = self.mesh["pp"]
                world.stage_mesh(device, self.mesh)  # now, while all ranks are at the same place
            self._close = weakref.finalize(
                self.engine, _close, cleanup.pop_all(), device, os.getpid()
            )
        atexit.register(self._close)  # to run before the process group is destroyed
        guard.watch(self.engine)

    def _connect(self, mesh: DeviceMesh | None, cleanup: ExitStack) -> Engine:
        config, device = self.config, self.device
        health = Health(device, config.timeout)
        cleanup.callback(health.close)
        health.listen(lambda _: rendezvous.end_job_at_exit(1))
        everyone = Group(health)
        cleanup.callback(everyone.close)
        self.rank, self.world_size = everyone.rank, everyone.size
        everyone.require_same({**config.model_dump(), "device": device.type})
        if config.mirror and everyone.size > 1:
            raise ConfigError(f"a mirror is one process, but this job has {everyone.size}")

        self.mesh = world.expert_mesh(device, config.ep_size, config.pp_size, mesh)
        teams = [[0]] if self.mesh is None else world.expert_groups(self.mesh)
        seats = everyone.gather(Seat.here(device), "say where it runs")
        topology = Topology.of(seats, teams, config.ranks_per_node)
        health.peers = peers = next(team for team in teams if self.rank in team)
        health.elsewhere = topology.elsewhere(self.rank)
        self.ep_rank, self.ep_size = peers.index(self.rank), len(peers)
        stages = [[0]] if self.mesh is None else world.stages(self.mesh)
        stage = everyone if len(stages) == 1 else Group(health, stages)
        cleanup.callback(stage.close)
        self.pp_rank, self.pp_size = stages.index(stage.members), len(stages)

        two_hops = why_one_hop(config, topology, device) is None
        self.partition = Partition(device, config.partition, config.comm_sms, two_hops=two_hops)
        connector = Connector(config, topology, everyone, device, cleanup)
        self.transport = connector.open(self.partition.lanes)
        self.counters = self.transport.counters
        return Engine(
            config, device, self.partition, self.transport, everyone, stage, topology, self.mesh
        )

    @property
    def replicas(self) -> DeviceMesh | None:
        """The ranks that hold the same experts as this one, if the mesh has such an axis."""
        if self.mesh is None:
            return None
        others = [name for name in self.mesh.mesh_dim_names or () if name not in ("ep", "pp")]
        return self.mesh[others[0]] if others else None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Make a runtime from a file's `runtime:` section. Keywords take precedence."""
        return cls(**config_file.load(path).runtime.keywords(**settings))

    def dispatch(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, num_experts: int
    ) -> Dispatched:
        """Send each token to the ranks that hold its experts, once to each. Differentiable.

        Rank r holds the r-th of equal runs of the `num_experts` experts.

        Args:
            x: [tokens, hidden].
            topk_ids: [tokens, top_k] integers; -1 is no pick.
            topk_weights: [tokens, top_k].
        """
        return exchange.dispatch(self.engine, x, topk_ids, topk_weights, num_experts)

    def combine(self, rows: Tensor, dispatched: Dispatched) -> Tensor:
        """The plain sum, at each token's home, of the rows made from it. Differentiable.

        `rows` has a row for each of `dispatched.x`, of any width. Apply the weights beforehand.
        """
        return exchange.combine(self.engine, rows, dispatched)

    def shard_experts(self, module: nn.Module) -> nn.Module:
        """Spread a module of your own over the ranks, in place. All its parameters are [E, ...].

        They become `Shard(0)` DTensors that `replicate`, `fully_shard` and checkpoints handle. In
        its `forward` the module sees plain tensors with this rank's experts, and their gradients
        follow `expert_grads`. Call it on every rank, also on one that has got no rows.
        """
        sharding.shard(module, self.engine)
        if not any(parameter.is_meta for parameter in module.parameters()):
            module.to(self.device)
        own_experts.prepare(module)
        return module

    def check(self) -> None:
        """Wait for the lanes, and raise what has failed there."""
        self.engine.check()

    def slowest_rank(self) -> tuple[int, float]:
        """The rank that has held the others up most, and by how many seconds. All ranks call it."""
        return slowest(self.engine.group.gather(self.counters.seconds_waited, "compare waits"))

    def close(self) -> None:
        """Wait for the lanes and free the buffers. Safe to repeat, and to call alone."""
        self.engine.closed = True
        self._close()
        atexit.unregister(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not self.engine.closed:
            self.engine.give_up(error)
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same runtime."""
        return self

    def __reduce__(self) -> NoReturn:
        self.engine.__reduce__()

    def __str__(self) -> str:
        transport = self.transport
        count = self.config.mirror or self.world_size
        ranks = f"{count} {'mirrored ' if self.config.mirror else ''}rank{'s' * (count > 1)}"
        if self.ep_size < self.world_size:
            ranks += f" in expert groups of {self.ep_size}"
        if self.pp_size > 1:
            ranks += f" and pipelines of {self.pp_size}"
        return (
            f"{ranks} on {self.device.type}; {self.partition}; "
            f"{transport.name} transport with {transport.ops.name} kernels ({transport.reason})"
        )


def _close(cleanup: ExitStack, device: torch.device, process: int) -> None:
    if os.getpid() == process:  # a forked worker has the objects, but not what they stand for
        with driver.context(device):
            cleanup.close()
