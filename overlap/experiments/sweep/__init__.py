"""Experiments over settings: the sweep, its report, and the search."""
