"""The fused experts for sm_90a."""

from overlap.experts.hopper.kernels import MAX_EXPERTS, MAX_TOP_K
from overlap.experts.hopper.passes import HopperBackward, HopperForward

__all__ = ["MAX_EXPERTS", "MAX_TOP_K", "HopperBackward", "HopperForward"]
