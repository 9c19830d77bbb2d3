"""What runs when, on which lane."""

from overlap.schedulers.checker import check
from overlap.schedulers.executor import execute
from overlap.schedulers.library import pipeline, serial, transfer
from overlap.schedulers.schedule import Phase, Schedule, Step

__all__ = ["Phase", "Schedule", "Step", "check", "execute", "pipeline", "serial", "transfer"]
