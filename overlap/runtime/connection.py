"""What joins a rank to the others: its groups and its transport."""

from contextlib import ExitStack

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from overlap.a2a import Connector, Counters, why_one_hop
from overlap.config import RuntimeConfig
from overlap.cuda import driver
from overlap.distributed import Group, Health, Seat, Topology, rendezvous, world
from overlap.errors import ConfigError
from overlap.sm_partition import Partition


class Connection:
    """Every rank makes it. The mesh, the topology and the partition outlast a `reopen`."""

    def __init__(
        self,
        config: RuntimeConfig,
        device: torch.device,
        mesh: DeviceMesh | None,
        group: dist.ProcessGroup | None,
    ) -> None:
        self._config, self._device = config, device
        with driver.context(device), ExitStack() as cleanup:
            self._meet(cleanup)
            everyone = self.everyone
            everyone.require_same(
                {**config.model_dump(), "device": device.type, "group": group is not None}
            )
            if config.mirror and everyone.size > 1:
                raise ConfigError(f"a mirror is one process, but this job has {everyone.size}")

            if group is not None:
                mine = tuple(dist.get_process_group_ranks(group))
                mesh = world.mesh_of_groups(device, everyone.gather(mine, "name its expert group"))
            self.mesh = world.expert_mesh(device, config.ep_size, config.pp_size, mesh)
            self.replicas = None
            if self.mesh is not None and (axes := world.other_axes(self.mesh, "ep")):
                self.replicas = world.regrouped(self.mesh, axes)
            teams = [[0]] if self.mesh is None else world.expert_groups(self.mesh)
            seats = everyone.gather(Seat.here(device), "say where it runs")
            self.topology = Topology.of(seats, teams, config.ranks_per_node)
            self._peers = next(team for team in teams if everyone.rank in team)
            self._stages = [[0]] if self.mesh is None else world.stages(self.mesh)
            self._join_stage(cleanup)
            self.pp_rank, self.pp_size = self._stages.index(self.stage.members), len(self._stages)

            two_hops = why_one_hop(config, self.topology, device) is None
            self.partition = Partition(device, config.partition, config.comm_sms, two_hops=two_hops)
            self._open_transport(cleanup, None)
            if self.pp_size > 1:
                world.stage_mesh(device, self.mesh)  # now, while all ranks are at the same place
            self._cleanup = cleanup.pop_all()

    def _meet(self, cleanup: ExitStack) -> None:
        health = Health(self._device, self._config.timeout)
        cleanup.callback(health.close)
        health.listen(lambda _: rendezvous.end_job_at_exit(1))
        self.everyone = Group(health)
        cleanup.callback(self.everyone.close)

    def _join_stage(self, cleanup: ExitStack) -> None:
        health = self.everyone.health
        health.peers, health.elsewhere = self._peers, self.topology.elsewhere(health.rank)
        self.stage = self.everyone if len(self._stages) == 1 else Group(health, self._stages)
        cleanup.callback(self.stage.close)

    def _open_transport(self, cleanup: ExitStack, counters: Counters | None) -> None:
        connector = Connector(self._config, self.topology, self.everyone, self._device, cleanup)
        self.transport = connector.open(self.partition.lanes, counters)
        cleanup.callback(self.transport.health.close)  # early, so that nobody waits for us
        cleanup.callback(self.partition.synchronize)

    def reopen(self) -> None:
        """Replace the groups and the transport, on every rank. The counters go on counting."""
        self.close()
        with driver.context(self._device), ExitStack() as cleanup:
            self._meet(cleanup)
            self._join_stage(cleanup)
            self._open_transport(cleanup, self.transport.counters)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        """Wait for the lanes and free the buffers. It needs no other rank."""
        with driver.context(self._device):
            self._cleanup.close()
