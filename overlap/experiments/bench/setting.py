"""What figures were measured on."""

import platform
from typing import Any

import torch

from overlap.errors import ConfigError
from overlap.experiments.doctor.machine import versions
from overlap.runtime import Runtime

_LINKS = {"host": "PCIe, to host memory and back", "peer": "this GPU's own memory"}


def card(device: torch.device) -> str:
    """Or the kind of CPU."""
    on_gpu = device.type == "cuda"
    return torch.cuda.get_device_name(device) if on_gpu else platform.machine() + " CPU"


def require_one_group(runtime: Runtime) -> None:
    """Raise if the ranks are several expert groups."""
    if runtime.ep_size < runtime.world_size:
        raise ConfigError("runtime.ep_size: a benchmark is one expert group; start that many ranks")


def machine(device: torch.device) -> dict[str, Any]:
    """The card and the versions."""
    return {"card": card(device), **versions()}


def of(runtime: Runtime) -> dict[str, Any]:
    """The card, the versions, the ranks, the SMs granted and a mirror's link."""
    setting = {
        **machine(runtime.device),
        "runtime": str(runtime),
        "comm_sms": runtime.partition.comm_sms,
        "compute_sms": runtime.partition.compute_sms,
    }
    if runtime.config.mirror:
        link = _LINKS.get(runtime.transport.last_hop.name, "none")
        link = link if runtime.device.type == "cuda" else "host memory"
        rate = runtime.config.link_gb_s
        setting["mirrored_link"] = f"{link}, slowed to {rate:g} GB/s" if rate else link
    if (nodes := runtime.config.mirrored_nodes) > 1:
        rate = runtime.config.network_gb_s
        setting["mirrored_network"] = f"{nodes} nodes" + (f", at {rate:g} GB/s" if rate else "")
    return setting
