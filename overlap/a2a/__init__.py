"""Moving rows between ranks."""

from overlap.a2a.counters import Counters, slowest
from overlap.a2a.network import NCCL_OVERRIDES
from overlap.a2a.plan import Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.select import Connector, why_one_hop
from overlap.a2a.tag import Exchange, Tag
from overlap.a2a.throttle import Throttle
from overlap.a2a.transport import Combine, Dispatch, Request, Transport

__all__ = [
    "NCCL_OVERRIDES",
    "Combine",
    "Connector",
    "Counters",
    "Dispatch",
    "Exchange",
    "Format",
    "Plan",
    "Request",
    "Rows",
    "Tag",
    "Throttle",
    "Transport",
    "slowest",
    "why_one_hop",
]
