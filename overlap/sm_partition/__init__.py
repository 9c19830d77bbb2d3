"""Splitting the GPU into a comm lane and a compute lane."""

from overlap.sm_partition.lanes import LEAST_SMS_FOR_TWO_HOPS, Lane, Lanes, nccl_blocks
from overlap.sm_partition.partition import Partition, usual_sms

__all__ = ["LEAST_SMS_FOR_TWO_HOPS", "Lane", "Lanes", "Partition", "nccl_blocks", "usual_sms"]
