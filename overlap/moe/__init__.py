"""The layer, its experts and its router."""

from overlap.moe.layer import Experts, MoE

__all__ = ["Experts", "MoE"]
