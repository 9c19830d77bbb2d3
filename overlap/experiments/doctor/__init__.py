"""The checks behind `overlap doctor`."""

from overlap.experiments.doctor.checks import examine
from overlap.experiments.doctor.finding import Finding, Level

__all__ = ["Finding", "Level", "examine"]
