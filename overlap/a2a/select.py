"""Chooses the kernels and the transport, from what all ranks have agreed."""

import os
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from overlap.a2a import probe
from overlap.a2a.collective import CollectiveTransport
from overlap.a2a.collective_hops import CollectiveHops
from overlap.a2a.counters import Counters
from overlap.a2a.host import HostTransport
from overlap.a2a.link import Rates
from overlap.a2a.local import LocalTransport
from overlap.a2a.ops import Kernels, Ops, Reference
from overlap.a2a.peer import PeerTransport
from overlap.a2a.peers import Mirror, Peers, UnevenMirror
from overlap.a2a.puts import KernelHops, open_hop
from overlap.a2a.shared import SharedTransport
from overlap.a2a.spares import Spares
from overlap.a2a.transport import Hop, Transport
from overlap.config import MAX_FANOUT, RuntimeConfig
from overlap.cuda import driver, pci
from overlap.distributed.group import Group
from overlap.distributed.topology import Team, Topology
from overlap.errors import ConfigError, DeviceError
from overlap.sm_partition import LEAST_SMS_FOR_TWO_HOPS, Lanes

#: Where `peer` is PCIe, `host` has to be this much faster to be worth its second copy.
_HOST_MARGIN = 1.1


def _ops(kernels: str, device: torch.device) -> Ops:
    if device.type != "cuda" or kernels == "torch" or driver.capability(device) < (8, 0):
        return Reference()
    return Kernels(hopper=kernels == "auto" and driver.architecture(device) == "sm_90a")


def _let_nccl_share_gpus(topology: Topology, rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    if not topology.shares_gpus:
        return
    gpus = [seat.gpu for seat in topology.seats]
    if rank == 0:
        warnings.warn(
            f"{len(gpus)} ranks share {len(set(gpus))} GPU(s). They take turns, so results are "
            "right but timings mean nothing",
            stacklevel=2,
        )
    os.environ.setdefault("NCCL_HOSTID", f"overlap-rank-{rank}")
    if len({seat.machine for seat in topology.seats}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def why_one_hop(config: RuntimeConfig, topology: Topology, device: torch.device) -> str | None:
    """None if tokens make two hops."""
    if not topology.spans_nodes and config.mirrored_nodes == 1:
        return "the ranks share a node"
    if topology.uneven:
        return f"the nodes are uneven, with {topology.uneven} ranks"
    if not topology.has_two_hops and not config.puts_by_kernels:
        return "each rank is alone on its node"
    budgeted = device.type == "cuda" and config.partition != "off" and config.comm_sms != 0
    asked = config.comm_sms
    if budgeted and asked != "auto" and asked + asked % 2 < LEAST_SMS_FOR_TWO_HOPS:
        return f"two hops need {LEAST_SMS_FOR_TWO_HOPS} comm SMs"
    return None


@dataclass(frozen=True)
class Connector:
    """Sets transports up. `everyone` calls it, and all expert groups come to the same kind."""

    config: RuntimeConfig
    topology: Topology
    everyone: Group
    device: torch.device
    #: Gets what has to be closed.
    cleanup: ExitStack

    def open(self, lanes: Lanes, counters: Counters | None = None) -> Transport:
        """The transport that the config asks for, within this rank's expert group."""
        config, topology, me = self.config, self.topology, self.everyone.rank
        _let_nccl_share_gpus(topology, me)
        ops, group = _ops(config.kernels, self.device), self._group(topology.expert_groups)
        ranks, mirrored = config.mirror or self.everyone.size, config.mirrored_nodes
        elsewhere = range(ranks // mirrored, ranks) if config.mirror else topology.elsewhere(me)
        counters = counters or Counters(ranks, elsewhere)
        transport: Transport
        if (config.mirror or group.size) == 1:
            transport = LocalTransport(ops, self.device, group, counters)
            transport.reason = "a rank that holds all the experts has nothing to send"
        elif not topology.spans_nodes and mirrored == 1:
            transport = self._inside(group, topology.expert_groups, ops, counters, lanes.comm.sms)
            self._add_spares(transport, group, topology.expert_groups)
        elif reason := why_one_hop(config, topology, self.device):
            transport = self._one_hop_across(group, ops, counters, lanes.comm.sms, reason)
        else:
            transport = self._two_hops(group, ops, counters, lanes)
        transport.require_mover(config)
        return transport

    def _group(self, teams: list[Team]) -> Group:
        if len(teams) == 1:
            return self.everyone
        group = Group(self.everyone.health, teams)
        self.cleanup.callback(group.close)
        return group

    def _collective(
        self, group: Group, ops: Ops, counters: Counters, sms: int, *, relays: bool = False
    ) -> CollectiveTransport:
        transport = CollectiveTransport(ops, self.device, group, counters, sms, relays=relays)
        self.cleanup.callback(transport.close)
        return transport

    def _one_hop_across(
        self, group: Group, ops: Ops, counters: Counters, sms: int, reason: str
    ) -> Transport:
        asked, has_mates = self.config.transport, max(map(len, self.topology.nodes)) > 1
        if asked in ("peer", "host"):
            raise ConfigError(f"transport {asked} cannot work here: {reason}")
        if self.config.puts_by_kernels:
            raise ConfigError(f"network kernels cannot work here: {reason}")
        if self.config.spare_experts:
            raise ConfigError(f"spare_experts needs two hops across nodes, but {reason}")
        if has_mates and self.everyone.rank == 0:
            warnings.warn(
                f"{reason}, so a token makes one hop, and crosses the network once for each "
                "destination rank",
                stacklevel=2,
            )
        transport = self._collective(group, ops, counters, sms)
        transport.reason = f"one hop, since {reason}"
        return transport

    def _two_hops(self, group: Group, ops: Ops, counters: Counters, lanes: Lanes) -> Transport:
        config, topology = self.config, self.topology
        rail, node = self._group(topology.rails), self._group(topology.nodes)
        inner = self._inside(node, topology.nodes, ops, counters, lanes.comm.sms)
        self._add_spares(inner, node, topology.nodes)
        mates = {rank: team for team in topology.nodes for rank in team}
        members, order = group.members, [rank for relay in rail.members for rank in mates[relay]]
        if config.mirror:
            members = order = list(range(config.mirror))
        transport: KernelHops | CollectiveHops
        if config.puts_by_kernels:
            hop = open_hop(config, self.everyone, rail, inner, self.cleanup)
            transport, carrier = KernelHops(members, group.rank, hop, inner, order), hop.port.name
        else:
            outer = self._collective(rail, ops, counters, lanes.between_nodes.sms, relays=True)
            transport = CollectiveHops(members, group.rank, outer, inner, order)
            carrier = "NCCL" if self.device.type == "cuda" else "gloo"
        transport.configure(config, lanes)
        transport.reason = (
            f"{carrier} between {transport.outer.ranks} nodes; {inner.name} among the "
            f"{inner.ranks} rank{'s' * (inner.ranks > 1)} of each, since {inner.reason}"
        )
        return transport

    def _inside(
        self, group: Group, teams: list[Team], ops: Ops, counters: Counters, sms: int
    ) -> Hop:
        """A transport among ranks of one node."""
        config, obstacle = self.config, self._obstacle(teams, ops)

        def make(name: str, reason: str) -> Hop:
            transport: Hop
            if name == "collective":
                transport = self._collective(group, ops, counters, sms)
            elif obstacle:
                raise ConfigError(f"transport {name} cannot work here: {obstacle}")
            else:
                transport = self._shared(name, group, ops, counters)
            transport.reason = reason
            return transport

        levels = config.spare_experts and self.device.type == "cuda"  # which needs peer
        if config.transport != "auto":
            return make(config.transport, "it was asked for")
        if config.mirror:
            if config.mirrored_nodes > 1 or levels:
                return make("peer", "the default for a mirror with nodes or spare experts")
            return make("host", "the default for a mirror")
        if obstacle or self.device.type != "cuda":
            return make("collective", obstacle or "the ranks are CPUs")
        try:
            peer = make("peer", "the GPUs can reach each other's memory")
        except DeviceError as error:
            return self._fall_back(make, f"peer failed: {error}")
        return peer if self.topology.spans_nodes or levels else self._faster(peer, make)

    def _add_spares(self, hop: Hop, group: Group, teams: list[Team]) -> None:
        """On a GPU the experts read their slots in its own memory, where the owners must reach."""
        if not self.config.spare_experts:
            return
        obstacle = self._obstacle(teams, hop.ops)
        if self.device.type == "cuda" and hop.name != "peer":
            obstacle = f"it needs the peer transport, and this is {hop.name}: {hop.reason}"
        if hop.ranks > MAX_FANOUT:
            obstacle = f"it levels {MAX_FANOUT} ranks of a node at most, not {hop.ranks}"
        if obstacle:
            raise ConfigError(f"spare_experts cannot work here: {obstacle}")

        def make() -> None:
            hop.spares = Spares(
                hop, hop.peers if isinstance(hop, SharedTransport) else Peers(group)
            )
            self.cleanup.callback(hop.spares.close)

        self.everyone.attempt(make, "share its spare slots")

    def _fall_back(self, make: Callable[[str, str], Hop], reason: str) -> Hop:
        try:
            transport = make("host", reason)
        except DeviceError as error:
            transport = make("collective", f"{reason}; host failed: {error}")
        if self.everyone.rank == 0:
            warnings.warn(
                f"rows go by the {transport.name} transport, which is slower than NVLink, since "
                f"{transport.reason}. Set transport: {transport.name} if that is as it should be",
                stacklevel=2,
            )
        return transport

    def _faster(self, peer: Hop, make: Callable[[str, str], Hop]) -> Hop:
        """Across a CPU's bridges, peer access can be slower than the way through host memory."""
        direct = peer.link
        if direct is None or direct.rates is None or not direct.pcie:
            return peer
        try:
            host = make("host", f"peer access gave only {direct.rates.best:.0f} GB/s")
        except DeviceError:
            return peer
        assert host.link is not None and host.link.rates is not None
        wins = host.link.rates.best > _HOST_MARGIN * direct.rates.best
        (peer if wins else host).close()
        return host if wins else peer

    def _obstacle(self, teams: list[Team], ops: Ops) -> str | None:
        """What keeps the ranks of any team from sharing memory."""
        lacks_kernels = self.device.type == "cuda" and not isinstance(ops, Kernels)
        if any(self.everyone.gather(lacks_kernels, "compare kernels")):
            return "a GPU runs without our kernels"
        if sys.platform != "linux":
            return "sharing memory needs Linux"
        if not self.topology.on_one_machine(teams):
            return "the ranks are on different machines, or in different containers"
        return None

    def _shared(self, name: str, group: Group, ops: Ops, counters: Counters) -> Hop:
        """If one group cannot share memory, none does."""
        config, kind = self.config, PeerTransport if name == "peer" else HostTransport
        peers = Peers(group)
        if config.mirror and config.mirror_rank is not None:
            peers = UnevenMirror(
                group, config.mirror, self.device, config.link_gb_s, config.mirror_rank
            )
        elif config.mirror:
            ranks = config.mirror // config.mirrored_nodes
            peers = Mirror(group, ranks, self.device, config.link_gb_s)
        pcie = name == "peer" and self._is_pcie(group)
        with ExitStack() as undo:

            def make() -> SharedTransport:
                transport = kind(ops, self.device, peers, counters, pcie=pcie)
                undo.callback(transport.close)
                return transport

            transport = self.everyone.attempt(make, "share memory")
            transport.adopt(config, self._rates(transport))
            self.cleanup.push(undo.pop_all())
        return transport

    def _is_pcie(self, group: Group) -> bool:
        """Whether any rank of the job can see that it has no NVLink to one of its group."""
        gpus = [self.topology.seats[rank].gpu for rank in group.members]
        return any(self.everyone.gather(pci.lies_between(self.device, gpus), "compare links"))

    def _rates(self, transport: SharedTransport) -> Rates | None:
        """Those of the group whose link is slowest. Ranks that take turns on a GPU have none."""
        if self.device.type != "cuda" or self.topology.shares_gpus or transport.ranks == 1:
            return None
        mine = self.everyone.attempt(partial(probe.measure, transport), "time its link")
        return min(self.everyone.gather(mine, "agree on the link's rate"))
