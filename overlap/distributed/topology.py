"""Which ranks share a node, and so how many hops a token makes."""

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch

from overlap.errors import ConfigError

Team = list[int]


class Seat(NamedTuple):
    """Where a rank runs."""

    host: str
    #: Equal for ranks that can open each other's memory.
    machine: str
    #: The torchrun agent that started it, if one did.
    agent: str | None
    #: The GPU's UUID, since its index depends on what a process is allowed to see.
    gpu: str | None

    @classmethod
    def here(cls, device: torch.device) -> Self:
        """This rank's."""
        parts = [socket.gethostname()]
        with suppress(OSError):
            parts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
            parts.append(os.readlink("/proc/self/ns/pid"))
        gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
        return cls(parts[0], " ".join(parts), os.environ.get("GROUP_RANK"), gpu)


@dataclass(frozen=True)
class Topology:
    """The whole job's layout. Every rank works out the same one. Ranks are the world's."""

    seats: list[Seat]
    #: The number of each rank's node.
    node_of: list[int]
    #: The sets of ranks that each hold one copy of the experts.
    expert_groups: list[Team]

    @classmethod
    def of(cls, seats: list[Seat], expert_groups: list[Team], ranks_per_node: int | None) -> Self:
        """A node is one launcher's ranks on one machine, or else a run of `ranks_per_node`."""
        if ranks_per_node is not None:
            if ranks_per_node > len(seats) > 1:
                raise ConfigError(
                    f"ranks_per_node is {ranks_per_node}, but the job has {len(seats)} ranks"
                )
            return cls(seats, [rank // ranks_per_node for rank in range(len(seats))], expert_groups)
        numbers: dict[object, int] = {}
        nodes = [numbers.setdefault((seat.machine, seat.agent), len(numbers)) for seat in seats]
        return cls(seats, nodes, expert_groups)

    def by_node(self, ranks: Iterable[int]) -> list[Team]:
        """The ranks, node by node."""
        nodes: dict[int, Team] = {}
        for rank in ranks:
            nodes.setdefault(self.node_of[rank], []).append(rank)
        return list(nodes.values())

    @property
    def nodes(self) -> list[Team]:
        """Each expert group's ranks on each node."""
        return [node for group in self.expert_groups for node in self.by_node(group)]

    @property
    def rails(self) -> list[Team]:
        """Each expert group's ranks with the same index on their nodes. Needs even nodes."""
        groups = map(self.by_node, self.expert_groups)
        return [sorted(rail) for nodes in groups for rail in zip(*nodes, strict=True)]

    def elsewhere(self, rank: int) -> Team:
        """The ranks on other nodes than this one's."""
        return [other for other, node in enumerate(self.node_of) if node != self.node_of[rank]]

    @property
    def shares_gpus(self) -> bool:
        """Whether any two ranks take turns on one GPU."""
        gpus = [seat.gpu for seat in self.seats if seat.gpu is not None]
        return len(set(gpus)) < len(gpus)

    @property
    def spans_nodes(self) -> bool:
        """Whether any token has to leave its node."""
        return len(self.nodes) > len(self.expert_groups)

    @property
    def uneven(self) -> str | None:
        """The numbers of ranks that expert groups have on their nodes, if those differ."""
        sizes = [len(node) for node in self.nodes]
        return ", ".join(map(str, sizes)) if len(set(sizes)) > 1 else None

    @property
    def has_two_hops(self) -> bool:
        """Whether there is both a way between nodes and a way inside them."""
        return self.spans_nodes and not self.uneven and len(self.nodes[0]) > 1

    def on_one_machine(self, teams: Sequence[Team]) -> bool:
        """Whether the ranks of each team can open each other's memory."""
        return all(len({self.seats[rank].machine for rank in team}) == 1 for team in teams)
