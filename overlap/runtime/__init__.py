"""The runtime, and how it turns a layer's call into work on the lanes."""

from overlap.runtime.exchange import Dispatched
from overlap.runtime.runtime import Runtime

__all__ = ["Dispatched", "Runtime"]
