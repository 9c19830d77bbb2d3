"""What runs when, on which lane."""

from overlap.schedulers.checker import check
from overlap.schedulers.executor import Program
from overlap.schedulers.interleaver import Interleaver
from overlap.schedulers.library import chunked, pair, serial, side
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.schedulers.tracing import Routed, Span, recording

__all__ = [
    "Interleaver",
    "Phase",
    "Program",
    "Routed",
    "Schedule",
    "Span",
    "Step",
    "check",
    "chunked",
    "pair",
    "recording",
    "serial",
    "side",
]
