"""The fused experts for every GPU from sm_80 on."""

from overlap.experts.portable.kernels import MAX_MATRIX_ELEMENTS
from overlap.experts.portable.passes import PortableBackward, PortableForward
from overlap.experts.portable.tiles import tiling_for

__all__ = ["MAX_MATRIX_ELEMENTS", "PortableBackward", "PortableForward", "tiling_for"]
