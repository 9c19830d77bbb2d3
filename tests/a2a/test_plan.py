"""The layout of received rows, which every rank must work out alike."""

import numpy as np
import pytest
import torch

from overlap.a2a.control import behind
from overlap.a2a.plan import cut, lay_out


def test_chunks_are_even_and_small_calls_use_few_pieces():
    assert cut(10, chunks=4, pieces=1, least=1) == [0, 2, 5, 7, 10]
    assert cut(10, chunks=2, pieces=3, least=4) == [0, 5, 5, 5, 10, 10, 10]
    assert cut(18, chunks=2, pieces=3, least=4) == [0, 5, 9, 9, 14, 18, 18]


@pytest.mark.parametrize(("ranks", "chunks", "each"), [(2, 1, 1), (3, 4, 2), (16, 2, 3)])
def test_senders_fill_each_ranks_rows_exactly_once(ranks, chunks, each):
    random = np.random.default_rng(ranks)
    reports = random.integers(0, 5, (ranks, chunks * each, 2 + ranks + 2 * ranks))
    reports[:, :, :2] = 9, 0
    plans = [
        lay_out(torch.empty(0), reports, rank=rank, ranks=ranks, chunks=chunks, top_k=2)
        for rank in range(ranks)
    ]
    assert {plan.most_rows for plan in plans} == {max(plan.rows for plan in plans)}
    for target, receiver in enumerate(plans):
        written = []
        for source, sender in enumerate(plans):
            for out, back in zip(sender.chunks, receiver.chunks, strict=True):
                for piece, theirs in zip(out.pieces, back.pieces, strict=True):
                    assert theirs.received[source] == piece.sent[target]
                    rows = range(piece.first[target], piece.first[target] + piece.sent[target])
                    inside = back.rows if source == target else theirs.remote
                    assert all(inside.start <= row < inside.stop for row in rows)
                    written += rows
        assert sorted(written) == list(range(receiver.rows))


def test_counters_compare_across_the_wrap():
    flags = np.array([2**32 - 1, 0, 1, 2], dtype=np.uint32)
    assert behind(flags, 1).tolist() == [True, True, False, False]
    assert not behind(flags, 2**32 - 1).any()
