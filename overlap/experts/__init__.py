"""The experts' maths, on rows that have arrived."""

from overlap.experts.base import (
    ACTIVATIONS,
    SWIGLU,
    Activation,
    Backward,
    Batch,
    Forward,
    Gated,
    Shape,
    Split,
    Weights,
    own_rows_only,
)
from overlap.experts.convert import Conversion, convert, lower_convert
from overlap.experts.lora import Adapter
from overlap.experts.select import Path, choose

__all__ = [
    "ACTIVATIONS",
    "SWIGLU",
    "Activation",
    "Adapter",
    "Backward",
    "Batch",
    "Conversion",
    "Forward",
    "Gated",
    "Path",
    "Shape",
    "Split",
    "Weights",
    "choose",
    "convert",
    "lower_convert",
    "own_rows_only",
]
