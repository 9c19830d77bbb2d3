"""The four operations that every transport is made of, as kernels and as their PyTorch twins."""

from overlap.a2a.ops.base import OPEN, READS_PER_WRITE, Alarm, Early, Gate, Ops, Places, Placing
from overlap.a2a.ops.kernels import Kernels
from overlap.a2a.ops.reference import Reference

__all__ = [
    "OPEN",
    "READS_PER_WRITE",
    "Alarm",
    "Early",
    "Gate",
    "Kernels",
    "Ops",
    "Places",
    "Placing",
    "Reference",
]
