"""The ranks of a job: how they meet, where they run, and what happens when one fails."""

from overlap.distributed.group import Group
from overlap.distributed.health import Health
from overlap.distributed.topology import Seat, Topology

__all__ = ["Group", "Health", "Seat", "Topology"]
