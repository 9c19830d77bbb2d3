"""A router's maths, from its logits to the picks: fused on a GPU, and in plain PyTorch."""

from overlap.router.fused import can_fuse, route_fused
from overlap.router.reference import Picks, Rule, route

__all__ = ["Picks", "Rule", "can_fuse", "route", "route_fused"]
