"""What runs when, on which lane."""

from overlap.schedulers.checker import check
from overlap.schedulers.drawing import draw
from overlap.schedulers.executor import execute
from overlap.schedulers.interleaver import Interleaver
from overlap.schedulers.library import chunked, pair, serial, side, transfer
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.schedulers.tracing import Span, recording

__all__ = [
    "Interleaver",
    "Phase",
    "Schedule",
    "Span",
    "Step",
    "check",
    "chunked",
    "draw",
    "execute",
    "pair",
    "recording",
    "serial",
    "side",
    "transfer",
]
