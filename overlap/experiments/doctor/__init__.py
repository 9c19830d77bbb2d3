"""The checks behind `overlap doctor`."""

from overlap.experiments.doctor.finding import Finding, Level
from overlap.experiments.doctor.visit import examine

__all__ = ["Finding", "Level", "examine"]
