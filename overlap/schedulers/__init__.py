"""What runs when, on which lane."""

from overlap.schedulers.checker import check
from overlap.schedulers.drawing import draw
from overlap.schedulers.executor import execute
from overlap.schedulers.library import chunked, pair, serial, side, transfer
from overlap.schedulers.schedule import Phase, Schedule, Step
from overlap.schedulers.tracing import Span, recording
from overlap.schedulers.turns import Turns

__all__ = [
    "Phase",
    "Schedule",
    "Span",
    "Step",
    "Turns",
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
