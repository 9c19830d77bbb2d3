"""The experts' maths, on rows that have arrived."""

from overlap.experts.base import ACTIVATIONS, Backward, Batch, Forward, Weights
from overlap.experts.select import Path, choose

__all__ = ["ACTIVATIONS", "Backward", "Batch", "Forward", "Path", "Weights", "choose"]
