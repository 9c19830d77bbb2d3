"""The counts from which every rank works out where a call's rows go.

A call's tokens are cut into chunks, which the scheduler overlaps, and a chunk into pieces, so that
a slow link can receive one piece while it sends the next. For each target rank and each piece, a
rank writes one **record**: the rows and the picks that it has for that target, a bad expert id or
0, and if the host wants them, the picks of each of the target's experts.
"""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from overlap.a2a.faults import bad_id_message
from overlap.cuda import bucket
from overlap.errors import InputError

Counts = NDArray[np.int64]

#: A record's columns, as in `picks.cuh`.
ROWS, PICKS, BAD_ID, COLUMNS = 0, 1, 2, 3

#: The tokens that a block of `count.cu` takes at once, and the most blocks that are worth it.
_BLOCK_TOKENS, MOST_BLOCKS = 256, 32


class Cut(NamedTuple):
    """How a call's picks are counted and placed. Lowering may know no more of them."""

    top_k: int
    experts: int
    ranks: int
    rank: int
    pieces: int
    blocks_each: int
    #: Whether the records have each expert's picks.
    by_expert: bool
    #: Whether rows are placed in this rank's send buffer, and not in the targets' memory.
    packed: bool = False
    #: Whether the rank's own tokens get rows among those that it receives.
    to_self: bool = False

    @property
    def width(self) -> int:
        """Of a record."""
        return COLUMNS + self.by_expert * self.experts // self.ranks

    @property
    def origin(self) -> int:
        """The target of the first record. The others follow round the ring of ranks."""
        return 0 if self.packed else self.rank

    @property
    def own(self) -> int:
        """The rank whose tokens get no rows, or -1."""
        return -1 if self.to_self else self.rank

    @property
    def fanout(self) -> int:
        """The most ranks that a token can go to."""
        return min(self.top_k, self.ranks)


@lru_cache(maxsize=1024)
def blocks_for(tokens: int, pieces: int = 1) -> int:
    """How many blocks count each piece."""
    return max(1, min(bucket(tokens) // _BLOCK_TOKENS, MOST_BLOCKS) // pieces)


def even_bounds(tokens: int, pieces: int) -> list[int]:
    """The first token of each piece, and then the number of tokens."""
    return [tokens * piece // pieces for piece in range(pieces + 1)]


@lru_cache(maxsize=1024)
def _fractions(shares: tuple[int, ...], pieces_each: int) -> tuple[int, ...]:
    return 0, *accumulate(share for share in shares for _ in range(pieces_each))


def bounds_of(tokens: int, shares: tuple[int, ...], pieces_each: int) -> list[int]:
    """The same for chunks whose sizes are as their `shares`, each in even pieces."""
    fractions = _fractions(shares, pieces_each)
    return [tokens * before // fractions[-1] for before in fractions]


def capacity_of(factor: float, tokens: Sequence[int], top_k: int, least: int = 0) -> int:
    """The picks that each rank holds under a `capacity_factor`, when ranks bring these tokens.

    It is at `least` so many, unless the call has fewer.
    """
    picks, share = sum(tokens) * top_k, min(Fraction(str(factor)) / len(tokens), Fraction(1))
    return max(ceil(share * picks), min(picks, least))


class Arrivals(NamedTuple):
    """What a call brings to one rank."""

    #: Where each piece's rows from the other ranks start, and then their number.
    starts: list[int]
    #: The picks of each chunk, those of the rank's own tokens included.
    picks: list[int]
    #: The same for each expert, if the records have that.
    by_expert: list[list[int]] | None
    #: How many of its own tokens it reads in place.
    own: int

    @classmethod
    def of(cls, records: Counts, own: int | None, chunks: int) -> Self:
        """From each source's records for the rank, [sources, pieces, width]; `own` is its own.

        That is None if its own tokens arrive as rows, like any others.
        """
        total = records.sum(0)
        rows = (total[:, ROWS] - (0 if own is None else records[own, :, ROWS])).cumsum().tolist()
        by_chunk = total.reshape(chunks, -1, total.shape[1]).sum(1).tolist()
        by_expert = [chunk[COLUMNS:] for chunk in by_chunk] if total.shape[1] > COLUMNS else None
        own_rows = sum([chunk[ROWS] for chunk in by_chunk]) - rows[-1]
        return cls([0, *rows], [chunk[PICKS] for chunk in by_chunk], by_expert, own_rows)


def find_bad_id(records: Counts, sources: Sequence[int]) -> tuple[int, int]:
    """The lowest of the `sources` that has a bad id, and that id. Else two zeros."""
    bad_ids = records[:, :, BAD_ID]
    if not bad_ids.any():
        return 0, 0
    return min(
        (sources[source], int(bad_ids[source, piece])) for source, piece in np.argwhere(bad_ids)
    )


def lowest_bad_id(found: Iterable[Sequence[int]]) -> tuple[int, int]:
    """The first of several results of `find_bad_id` that has found one."""
    return min(((rank, bad_id) for rank, bad_id in found if bad_id), default=(0, 0))


def refuse_bad_id(rank: int, bad_id: int, experts: int) -> None:
    """Every rank hears of every bad id, so all raise alike."""
    if bad_id:
        raise InputError(bad_id_message(bad_id, rank, experts))
