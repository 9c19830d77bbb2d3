"""Turns an SM budget into lanes."""

import functools
import os
import warnings
from dataclasses import replace
from typing import Literal, NamedTuple

import torch

from overlap.cuda import Stream, driver
from overlap.errors import ConfigError
from overlap.sm_partition import green
from overlap.sm_partition.lanes import LEAST_SMS_FOR_TWO_HOPS, Lane, Lanes

#: One SM to send and one to receive; one cluster of two to compute.
_LEAST_SMS = 2
_MOST_SM_IDS = 1024


def granted_sms(asked: int, total: int) -> int:
    """The budget rounded up to whole pairs of SMs."""
    most = (total - _LEAST_SMS) // 2 * 2
    if not 1 <= asked <= most:
        raise ConfigError(
            f"comm_sms is {asked}, but on this GPU of {total} SMs it must be from 1 to {most}. "
            "To reserve none, use partition: off"
        )
    return asked + asked % 2


def usual_sms(total: int) -> int:
    """DeepSeek-V3's share, 20 of 132, for as long as nothing is known of the layers."""
    return max(LEAST_SMS_FOR_TWO_HOPS, round(total * 10 / 132) * 2) if total else 20


# Streams are kept for the life of the process, so runtimes with the same budget share them.
@functools.cache
def _green_streams(device: torch.device, comm_sms: int, count: int) -> list[Stream]:
    comm, rest = green.split(device, 1, comm_sms)
    if not comm or rest.sm.smCount < _LEAST_SMS:
        raise ConfigError(f"the driver cannot split {comm_sms} SMs off {device}: ask for fewer")
    return [*green.streams(device, [rest], 2), *green.streams(device, comm, count)]


@functools.cache
def _plain_queues(device: torch.device, count: int) -> list[torch.cuda.Stream]:
    """Where the lanes compete for an SM, the comm lane goes first."""
    return [torch.cuda.Stream(device, priority=priority) for priority in (0, 0, *[-1] * count)]


def _plain_streams(
    device: torch.device, comm_sms: int, compute_sms: int, count: int
) -> list[Stream]:
    queues, sizes = _plain_queues(device, count), (compute_sms, compute_sms, *[comm_sms] * count)
    return [Stream(device, *pair) for pair in zip(queues, sizes, strict=True)]


def usable_mode(mode: str, device: torch.device) -> str:
    """`cap` in the place of `green` where the driver is too old for that."""
    if mode != "green" or device.type != "cuda" or not (obstacle := green.obstacle()):
        return mode
    warnings.warn(
        f"green contexts are not available: {obstacle}. Using partition: cap, which limits the "
        "lanes' grids but does not keep their SMs apart. Update the driver, or set partition: cap",
        stacklevel=6,
    )
    return "cap"


class _Division(NamedTuple):
    lanes: Lanes
    dense: Stream
    visited: dict[Lane, torch.Tensor]


class Partition:
    """How the GPU is divided.

    `green` gives each lane SMs of its own. `cap` only limits the lanes' grids, on plain streams.
    `off`, like a budget of 0, lets both use the whole GPU. On a CPU the lanes exist, but the budget
    has no effect.
    """

    def __init__(
        self,
        device: torch.device,
        mode: str,
        comm_sms: int | Literal["auto"],
        *,
        two_hops: bool = False,
    ) -> None:
        self._device, self.sms = device, driver.sm_count(device)
        self._two_hops, self._queues = two_hops, 5 if two_hops else 4
        #: By mode and granted SMs. Launch plans and graphs refer to them, so they are all kept.
        self._divisions: dict[tuple[str, int], _Division] = {}
        self._visited: dict[Lane, torch.Tensor] = {}
        #: Both lanes on all SMs, for schedules that run one thing at a time.
        self.lanes = self.whole = Lanes.inline(device)
        #: One more stream on the compute SMs, for layers that are not ours.
        self.dense = self.lanes.compute
        self.configure(mode, comm_sms)
        if device.type != "cuda":
            return
        self.whole = Lanes.of(*_plain_streams(device, self.sms, self.sms, self._queues)[1:])
        if os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
            warnings.warn(
                "CUDA_DEVICE_MAX_CONNECTIONS=1 puts all streams in one hardware queue, so little "
                "will overlap. Unset it",
                stacklevel=3,
            )

    def _first_budget(self, comm_sms: int | Literal["auto"]) -> int:
        return usual_sms(self.sms) if comm_sms == "auto" else comm_sms

    def prepare(self, mode: str, comm_sms: int | Literal["auto"]) -> None:
        """Raise if `configure` would. The lanes stay as they are."""
        if self._device.type == "cuda":
            self._division(usable_mode(mode, self._device), self._first_budget(comm_sms))

    def configure(self, mode: str, comm_sms: int | Literal["auto"]) -> None:
        """Take over these settings. The caller's stream has waited for any earlier lanes."""
        self._mode, self._automatic = usable_mode(mode, self._device), comm_sms == "auto"
        self.divide(self._first_budget(comm_sms))

    def divide(self, comm_sms: int) -> None:
        """The same for the budget alone."""
        if self._device.type == "cuda":
            self.lanes, self.dense, self._visited = self._division(self._mode, comm_sms)
        self.asked_sms = comm_sms

    @property
    def mode(self) -> str:
        """The one in effect."""
        return self._mode if self.asked_sms else "off"

    def _division(self, mode: str, comm_sms: int) -> _Division:
        mode = mode if comm_sms else "off"
        key = (mode, self.sms if mode == "off" else granted_sms(comm_sms, self.sms))
        if key not in self._divisions:
            self._divisions[key] = self._new_division(*key)
        return self._divisions[key]

    def _new_division(self, mode: str, granted: int) -> _Division:
        device, total, count = self._device, self.sms, self._queues
        if mode == "off":
            dense, *streams = _plain_streams(device, total, total, count)
        elif self._two_hops and granted < LEAST_SMS_FOR_TWO_HOPS:
            raise ConfigError(f"comm_sms must be at least {LEAST_SMS_FOR_TWO_HOPS} for two hops")
        elif mode == "cap":
            dense, *streams = _plain_streams(device, granted, total - granted, count)
        else:
            dense, *streams = _green_streams(device, granted, count)
        visited = {
            lane: torch.zeros(_MOST_SM_IDS, dtype=torch.uint8, device=device) for lane in Lane
        }
        lanes = (Lane.COMPUTE, *[Lane.COMM] * count)
        watched = (
            replace(stream, visited=visited[lane])
            for stream, lane in zip(streams, lanes, strict=True)
        )
        return _Division(Lanes.of(*watched), dense, visited)

    @property
    def comm_sms(self) -> int:
        """The SMs that the comm lane was granted."""
        return self.lanes.comm_sms

    @property
    def compute_sms(self) -> int:
        """The SMs that the compute lane was granted."""
        return self.lanes.compute.sms

    def sms_used(self) -> dict[str, set[int]]:
        """For `comm` and `compute`, the `%smid` of every SM that these lanes have run on."""
        self.synchronize()
        return {
            lane.value: set(visited.nonzero().flatten().tolist())
            for lane, visited in self._visited.items()
        }

    def synchronize(self) -> None:
        """Block the host until the lanes are idle."""
        for lanes in (self.lanes, self.whole):
            for lane in Lane:
                for stream in lanes.streams(lane):
                    stream.synchronize()

    def __str__(self) -> str:
        if self._device.type != "cuda":
            return "no partition (SM budgets have no effect on a CPU)"
        if self.mode == "off":
            return f"no partition: both lanes use all {self.compute_sms} SMs"
        share = f"; {self.lanes.network.sms} between nodes" if self.lanes.network else ""
        return (
            f"{self.mode} partition: {self.comm_sms} comm + {self.compute_sms} compute SMs "
            f"({'auto' if self._automatic else f'{self.asked_sms} asked'}{share})"
        )
