"""Moving rows between ranks."""

from overlap.a2a.counters import Counters, slowest
from overlap.a2a.handle import Counting, Exchange, Handle, Levelling, Request, Spec
from overlap.a2a.header import Header, Kind
from overlap.a2a.link import PCIE_BYTES_IN_FLIGHT, Link
from overlap.a2a.local import LocalTransport
from overlap.a2a.network import NCCL_OVERRIDES
from overlap.a2a.rows import Format, Rows
from overlap.a2a.select import Connector, why_one_hop
from overlap.a2a.spares import CopyExchange, CopyLowering, Placement
from overlap.a2a.throttle import Throttle
from overlap.a2a.transport import Lowering, Transport

__all__ = [
    "NCCL_OVERRIDES",
    "PCIE_BYTES_IN_FLIGHT",
    "Connector",
    "CopyExchange",
    "CopyLowering",
    "Counters",
    "Counting",
    "Exchange",
    "Format",
    "Handle",
    "Header",
    "Kind",
    "Levelling",
    "Link",
    "LocalTransport",
    "Lowering",
    "Placement",
    "Request",
    "Rows",
    "Spec",
    "Throttle",
    "Transport",
    "slowest",
    "why_one_hop",
]
