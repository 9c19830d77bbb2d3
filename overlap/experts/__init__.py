"""The experts' maths, on rows that have arrived."""

from overlap.experts.base import (
    ACTIVATIONS,
    SWIGLU,
    Activation,
    Backward,
    Batch,
    Forward,
    Gated,
    Weights,
)
from overlap.experts.convert import convert
from overlap.experts.select import Path, choose

__all__ = [
    "ACTIVATIONS",
    "SWIGLU",
    "Activation",
    "Backward",
    "Batch",
    "Forward",
    "Gated",
    "Path",
    "Weights",
    "choose",
    "convert",
]
