"""The hop between nodes under `network: kernels`: one-sided puts, with no host between the hops."""

from overlap.a2a.puts.select import open_hop
from overlap.a2a.puts.transport import KernelHops

__all__ = ["KernelHops", "open_hop"]
