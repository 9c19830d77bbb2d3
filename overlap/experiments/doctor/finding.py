"""A line of the doctor's report."""

from collections.abc import Iterable, Sequence
from enum import Enum
from itertools import groupby
from typing import NamedTuple


class Level(Enum):
    """Only a problem makes the command fail."""

    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    """What was seen and, unless it is fine, what to do about it."""

    topic: str
    text: str
    level: Level = Level.OK
    advice: str = ""


def name_ranks(ranks: Iterable[int]) -> str:
    """As in `ranks 0-3, 8`."""
    ordered = sorted(ranks)
    runs = [list(run) for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    parts = (f"{run[0][1]}" + f"-{run[-1][1]}" * (len(run) > 1) for run in runs)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"


def merge(by_rank: Sequence[Sequence[Finding]]) -> list[Finding]:
    """Each finding once, with its ranks unless it is everyone's."""
    ranks_of: dict[Finding, list[int]] = {}
    for rank, findings in enumerate(by_rank):
        for finding in dict.fromkeys(findings):
            ranks_of.setdefault(finding, []).append(rank)
    topics = [finding.topic for finding in ranks_of]
    return [
        found
        if len(ranks) == len(by_rank)
        else found._replace(text=f"{found.text} ({name_ranks(ranks)})")
        for found, ranks in sorted(ranks_of.items(), key=lambda item: topics.index(item[0].topic))
    ]
