"""Where a GPU sits in its machine."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from overlap.cuda import driver

_DEVICES = Path("/sys/bus/pci/devices")


def lies_between(device: torch.device, uuids: Collection[str | None]) -> bool:
    """Whether PCIe is the way to any of those GPUs that this process can see.

    The driver does not name the link, but only NVLink has atomic operations between GPUs.
    """
    if device.type != "cuda":
        return False
    atomics = driver.api().CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    others = [
        driver.handle(torch.device("cuda", index))
        for index in range(torch.cuda.device_count())
        if index != device.index and str(torch.cuda.get_device_properties(index).uuid) in uuids
    ]
    here = driver.handle(device)
    return not all(driver.call("cuDeviceGetP2PAttribute", atomics, here, one) for one in others)


def _nearest_cpus(device: torch.device) -> set[int]:
    """Those of the GPU's NUMA node. A virtual machine may not say."""
    if device.type != "cuda":
        return set()
    card: Any = torch.cuda.get_device_properties(device)
    name = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    try:
        mask = int((_DEVICES / name / "local_cpus").read_text().replace(",", ""), 16)
    except OSError:
        return set()
    return {cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1}


@contextmanager
def near(device: torch.device) -> Iterator[None]:
    """Run this thread on the GPU's NUMA node, if it may, so that it takes its pages there."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed & _nearest_cpus(device) or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
