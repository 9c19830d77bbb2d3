"""Chooses the kernels and the transport, from what all ranks have agreed."""

import os
import socket
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from overlap.a2a.collective import CollectiveTransport
from overlap.a2a.group import Group
from overlap.a2a.local import LocalTransport
from overlap.a2a.ops import Kernels, Ops, Twins
from overlap.a2a.shared import SharedTransport
from overlap.a2a.transport import Transport
from overlap.config import RuntimeConfig
from overlap.cuda import driver
from overlap.errors import ConfigError, DeviceError


class _Seat(NamedTuple):
    """Where a rank runs."""

    #: Equal for ranks that can open each other's memory.
    node: str
    #: The GPU's UUID, since its index depends on what a process is allowed to see.
    gpu: str | None
    has_kernels: bool


def _node() -> str:
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _ops(kernels: str, device: torch.device) -> Ops:
    if (
        device.type != "cuda"
        or kernels == "torch"
        or torch.cuda.get_device_capability(device) < (8,)
    ):
        return Twins()
    return Kernels(hopper=kernels == "auto" and driver.architecture(device) == "sm_90a")


def _let_nccl_share_gpus(seats: list[_Seat], rank: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts."""
    gpus = [seat.gpu for seat in seats if seat.gpu is not None]
    if len(set(gpus)) == len(gpus):
        return
    if rank == 0:
        warnings.warn(
            f"{len(gpus)} ranks share {len(set(gpus))} GPU(s). They take turns, so results are "
            "right but timings mean nothing",
            stacklevel=2,
        )
    os.environ.setdefault("NCCL_HOSTID", f"overlap-rank-{rank}")
    if len({seat.node for seat in seats}) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _obstacle(seats: list[_Seat]) -> str | None:
    """What keeps the ranks from sharing memory."""
    if sys.platform != "linux":
        return "sharing memory needs Linux"
    if len({seat.node for seat in seats}) > 1:
        return "the ranks are on different nodes"
    if any(seat.gpu is not None and not seat.has_kernels for seat in seats):
        return "a GPU runs without our kernels"
    return None


def open_transport(
    config: RuntimeConfig, everyone: Group, group: Group, device: torch.device, comm_sms: int
) -> Transport:
    """Set up the transport that `config` asks for, among the ranks of `group`.

    `everyone` calls it, and all groups come to the same kind of transport.
    """
    ops, ranks = _ops(config.kernels, device), config.mirror or group.size
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
    seat = _Seat(_node(), gpu, isinstance(ops, Kernels))
    _let_nccl_share_gpus(everyone.gather(seat, "say where it runs"), everyone.rank)
    obstacles = everyone.gather(_obstacle(group.gather(seat, "say where it runs")), "compare")
    obstacle = next(filter(None, obstacles), None)

    def make(name: str, reason: str) -> Transport:
        transport: Transport
        if name == "local":
            transport = LocalTransport(ops, device, 0, 1)
        elif name == "collective":
            transport = CollectiveTransport(ops, device, group, comm_sms)
        elif obstacle:
            raise ConfigError(f"transport {name} cannot work here: {obstacle}")
        else:
            transport = _shared(
                everyone,
                partial(SharedTransport, name, ops, device, group, ranks, config.bytes_in_flight),
            )
        transport.reason = reason
        return transport

    if ranks == 1:
        return make("local", "a rank that holds all the experts has nothing to send")
    if config.transport != "auto":
        return make(config.transport, "it was asked for")
    if config.mirror:
        return make("host", "the default for a mirror")
    if obstacle or gpu is None:
        return make("collective", obstacle or "the ranks are CPUs")
    refusals: list[str] = []
    for name in ("peer", "host"):
        try:
            return make(name, "; ".join(refusals) or "the GPUs can reach each other's memory")
        except DeviceError as error:
            refusals.append(f"{name} failed: {error}")
    return make("collective", "; ".join(refusals))


def _shared(everyone: Group, make: Callable[[], Transport]) -> Transport:
    """If one group cannot share memory, none does."""
    made: list[Transport] = []
    try:
        everyone.attempt(lambda: made.append(make()), "share memory")
    except DeviceError:
        for transport in made:
            transport.close()
        raise
    return made[0]
