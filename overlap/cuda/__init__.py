"""Compiling, caching and launching kernels."""

from overlap.cuda.arguments import FRAME, EncodedMap, TensorMap, fields_of, plus
from overlap.cuda.compiler import Source
from overlap.cuda.kernel import ELEMENTS, aligned, host_words, padded, raise_if_stalled
from overlap.cuda.plan import Cache, Event, Plan, at_once, bucket, rounded_up
from overlap.cuda.stream import Stream, capturing
from overlap.cuda.triton_compiler import TritonSource, triton_obstacle

__all__ = [
    "ELEMENTS",
    "FRAME",
    "Cache",
    "EncodedMap",
    "Event",
    "Plan",
    "Source",
    "Stream",
    "TensorMap",
    "TritonSource",
    "aligned",
    "at_once",
    "bucket",
    "capturing",
    "fields_of",
    "host_words",
    "padded",
    "plus",
    "raise_if_stalled",
    "rounded_up",
    "triton_obstacle",
]
