"""The fused experts for sm_90a."""

from overlap.experts.hopper.passes import (
    HopperBackward,
    HopperForward,
    NarrowBackward,
    NarrowForward,
)
from overlap.experts.hopper.passes_fp8 import Fp8Backward, Fp8Forward
from overlap.experts.hopper.passes_lora import (
    LoraBackward,
    LoraForward,
    NarrowLoraBackward,
    NarrowLoraForward,
)
from overlap.experts.hopper.quantizers import quantize_weights

__all__ = [
    "Fp8Backward",
    "Fp8Forward",
    "HopperBackward",
    "HopperForward",
    "LoraBackward",
    "LoraForward",
    "NarrowBackward",
    "NarrowForward",
    "NarrowLoraBackward",
    "NarrowLoraForward",
    "quantize_weights",
]
