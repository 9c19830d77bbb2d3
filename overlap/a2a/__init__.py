"""Moving rows between ranks."""

from overlap.a2a.group import Group
from overlap.a2a.plan import Plan
from overlap.a2a.rows import Format, Rows
from overlap.a2a.select import open_transport
from overlap.a2a.tag import Stage, Tag
from overlap.a2a.transport import Combine, Dispatch, Request, Transport

__all__ = [
    "Combine",
    "Dispatch",
    "Format",
    "Group",
    "Plan",
    "Request",
    "Rows",
    "Stage",
    "Tag",
    "Transport",
    "open_transport",
]
