"""Splitting the GPU into a comm lane and a compute lane."""

from overlap.sm_partition.lanes import LEAST_SMS_FOR_TWO_HOPS, NCCL_MOST_BLOCKS, Lane, Lanes
from overlap.sm_partition.partition import Partition

__all__ = ["LEAST_SMS_FOR_TWO_HOPS", "NCCL_MOST_BLOCKS", "Lane", "Lanes", "Partition"]
