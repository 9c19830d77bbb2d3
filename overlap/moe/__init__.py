"""The layer, its router and its autograd."""

from overlap.moe.exchange import Dispatched
from overlap.moe.layer import Experts, MoE

__all__ = ["Dispatched", "Experts", "MoE"]
