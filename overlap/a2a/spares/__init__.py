"""Spare experts: for each call, idle ranks get copies of the busy ranks' experts."""

from overlap.a2a.spares.lowering import CopyExchange, CopyLowering
from overlap.a2a.spares.spares import Placement, Spares

__all__ = ["CopyExchange", "CopyLowering", "Placement", "Spares"]
