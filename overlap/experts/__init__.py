"""The experts' maths, on rows that have arrived."""

from overlap.experts.base import ACTIVATIONS, Backward, Batch, Forward, Gate, Gated, Weights
from overlap.experts.convert import convert
from overlap.experts.select import Path, choose

__all__ = [
    "ACTIVATIONS",
    "Backward",
    "Batch",
    "Forward",
    "Gate",
    "Gated",
    "Path",
    "Weights",
    "choose",
    "convert",
]
