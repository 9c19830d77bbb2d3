"""Prints a benchmark's tables, and keeps them in `bench.json`."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from overlap.cli import printing
from overlap.experiments.bench import Table, setting
from overlap.files import replace_file

FILE, FORMAT_VERSION = "bench.json", 1


class Report:
    """The file is written again after each table, so a run that fails keeps what it has."""

    def __init__(self, path: Path | None = None) -> None:
        self.path, self.console = path, printing.plain_console()
        self.points: list[dict[str, Any]] = []

    def begin(self, swept: dict[str, Any], measured_on: dict[str, Any]) -> None:
        """Start a point, with the values of its swept keys."""
        self.points.append({"sweep": swept, **measured_on, "tables": []})

    def add(self, table: Table, **measured_on: Any) -> None:
        """To the last point, with whatever has changed since that began."""
        printing.show_table(self.console, table)
        point = self.points[-1]
        point["tables"].append({k: v for k, v in asdict(table).items() if k != "timeline"})
        point |= measured_on
        if self.path:
            report = {"version": FORMAT_VERSION, "points": self.points}
            replace_file(self.path, json.dumps(report, indent=1) + "\n")


def alone(device: torch.device, out: Path | None) -> Report:
    """One of a single point, for the scripts in launch/. Without `out` it only prints."""
    if out:
        out.mkdir(parents=True, exist_ok=True)
    report, machine = Report(out and out / FILE), setting.machine(device)
    report.console.print(f"{machine['card']}, torch {machine['torch']}")
    report.begin({}, machine)
    return report


def publish(tables: Iterable[Table], device: torch.device, out: Path | None) -> None:
    """Add each table to such a report, as soon as it has been measured."""
    report = alone(device, out)
    for table in tables:
        report.add(table)
