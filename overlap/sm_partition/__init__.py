"""Splitting the GPU into a comm lane and a compute lane."""

from overlap.sm_partition.lanes import Lane, Lanes
from overlap.sm_partition.partition import Partition

__all__ = ["Lane", "Lanes", "Partition"]
