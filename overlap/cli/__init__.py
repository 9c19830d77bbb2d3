"""The commands: parse, call, print."""

from overlap.cli.app import main

__all__ = ["main"]
