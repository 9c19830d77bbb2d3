"""Compiling, caching and launching kernels."""

from overlap.cuda.compiler import Source
from overlap.cuda.kernel import ELEMENTS, address, aligned, launch, raise_if_stalled
from overlap.cuda.stream import Stream, capturing

__all__ = [
    "ELEMENTS",
    "Source",
    "Stream",
    "address",
    "aligned",
    "capturing",
    "launch",
    "raise_if_stalled",
]
