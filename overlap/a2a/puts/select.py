"""Chooses the port, and tries it out."""

from contextlib import ExitStack
from functools import partial

import torch

from overlap.a2a.network import Network
from overlap.a2a.ops import Kernels
from overlap.a2a.puts.gin import GinPort
from overlap.a2a.puts.gloo import GlooPort
from overlap.a2a.puts.hop import SIGNALS, PutHop, Signal
from overlap.a2a.puts.meeting import RailMeeting
from overlap.a2a.puts.mirror import MirrorPort
from overlap.a2a.puts.port import Port, Put
from overlap.a2a.puts.windows import Area
from overlap.a2a.rows import Format
from overlap.a2a.transport import Hop
from overlap.config import RuntimeConfig
from overlap.cuda import Stream
from overlap.distributed import Group
from overlap.errors import ConfigError, DeviceError


def _port(everyone: Group, rail: Group, hosts: Network, inner: Hop, cleanup: ExitStack) -> Port:
    if inner.device.type != "cuda":
        return GlooPort(rail, hosts)
    if not all(everyone.gather(isinstance(inner.ops, Kernels), "compare kernels")):
        raise ConfigError("network kernels cannot work here: a GPU runs without our kernels")
    port = GinPort(rail, inner.device, SIGNALS)
    cleanup.callback(port.close)
    everyone.attempt(port.compile, "compile the kernels of network: kernels")
    everyone.attempt(port.connect, "connect with NCCL's device API")
    return port


def _verify(hop: PutHop) -> None:
    """Pass a payload between every pair. Raises on a rank that gets another."""
    port, nodes, stream = hop.port, hop.ranks, Stream.of_caller(hop.device)
    signal, purpose, row = Signal.PICKS.of(0), "pass a test payload", Format(torch.int64, 256, 1)
    payloads = torch.arange(1, nodes * nodes * 256 + 1, device=hop.device).view(nodes, nodes, 256)
    areas = hop.windows.reserve(0, 2, payloads[0].nbytes)
    areas.rows(Area.PACKED, row, nodes).x.copy_(payloads[hop.rank])
    runs = areas.runs(Area.PACKED, Area.RELAYED, row, nodes, 0)
    port.put(stream, signal, Put(areas.window, hop.by_node, runs, 1), purpose)
    port.wait(stream, signal)
    stream.resolved().synchronize()
    hop.raise_if_failed()
    wrong = (areas.rows(Area.RELAYED, row, nodes).x != payloads[:, hop.rank]).any(1).tolist()
    if corrupt := [hop.members[node] for node in port.others if wrong[node]]:
        raise DeviceError(f"the test payload from rank {corrupt[0]} came out corrupt")


def open_hop(
    config: RuntimeConfig, everyone: Group, rail: Group, inner: Hop, cleanup: ExitStack
) -> PutHop:
    """The hop that feeds `inner`. All ranks call it, and if it fails on one it raises on all."""
    counters = inner.counters
    if config.mirror:
        relays = range(0, config.mirror, inner.ranks)
        mirror = MirrorPort(inner.device, rail.health, relays)
        return PutHop(mirror, rail, RailMeeting(None, mirror.members, 0, counters), inner)
    hosts = Network(rail, torch.device("cpu"), 0)
    try:
        port = _port(everyone, rail, hosts, inner, cleanup)
        hop = PutHop(port, rail, RailMeeting(hosts, rail.members, rail.rank, counters), inner)
        everyone.attempt(partial(_verify, hop), "reach the other nodes")
    except DeviceError as error:
        raise DeviceError(f"{error}. Set network: nccl to do without") from error
    return hop
