"""The operations that every transport is made of, as kernels and in plain PyTorch."""

from overlap.a2a.ops.base import NO_HANDSHAKE, READS_PER_WRITE, Handshake, Ops, Transfer
from overlap.a2a.ops.kernels import Kernels
from overlap.a2a.ops.reference import Reference

__all__ = [
    "NO_HANDSHAKE",
    "READS_PER_WRITE",
    "Handshake",
    "Kernels",
    "Ops",
    "Reference",
    "Transfer",
]
