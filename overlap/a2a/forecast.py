"""The room that a layer's next call is likely to need, from the counts of its earlier calls.

All ranks read the same counts, so each knows every rank's forecast, and whether it has held.
"""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from overlap.cuda import rounded_up

#: The room beyond the largest recent need. The heap's slots have the same for rows.
_MORE_PICKS, _MORE_ROWS = 9 / 8, 17 / 16
#: What is left, with each call, of a need that has not come again.
_MEMORY = 0.98


class Room(NamedTuple):
    """What a call has been given before its counts were known."""

    #: For each rank.
    picks: list[int]
    #: On any rank: the rows that are expected, and the most for which tensors are worth making.
    rows: int
    most_rows: int

    def holds(self, picks: Sequence[int], rows: int) -> bool:
        """Whether no rank has got more than this."""
        return rows <= self.most_rows and all(map(int.__le__, picks, self.picks))


class Forecast:
    """Needs are kept for each token of all ranks, and apart for each doubling of those tokens.

    A small call can be far more uneven than a large one, and must not set that one's room.
    """

    def __init__(self) -> None:
        self._needs: dict[tuple[int, int], list[float]] = {}

    def note(self, layer: int, tokens: int, picks: Sequence[int], rows: int) -> None:
        """A call of so many tokens has brought each rank its `picks`, and none over `rows`."""
        now = [count / max(tokens, 1) for count in (rows, *picks)]
        key = layer, tokens.bit_length()
        before = zip(now, self._needs.get(key, now), strict=True)
        self._needs[key] = [max(new, _MEMORY * old) for new, old in before]

    def room(self, layer: int, tokens: int, top_k: int) -> Room | None:
        """None for a layer's first call of about this size. The call noted last would fit."""
        if (needs := self._needs.get((layer, tokens.bit_length()))) is None:
            return None
        rows = min(ceil(needs[0] * tokens), tokens)
        # PyTorch's allocator serves sizes that come again from the blocks that it has.
        wanted = [rounded_up(ceil(need * tokens * _MORE_PICKS), 6) for need in needs[1:]]
        picks = [min(count, tokens * top_k) for count in wanted]
        return Room(picks, rows, min(ceil(rows * _MORE_ROWS), tokens))
