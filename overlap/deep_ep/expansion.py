"""The expanded layout: a **slot** for each pick, expert after expert, where a row has several.

Each expert's slots start at a multiple of the alignment. Those in between are zero.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap.deep_ep.common import round_up
from overlap.runtime.ordered import Routing


class Expansion:
    """Maps one dispatch's rows to slots and back. Nothing here waits for the GPU.

    Args:
        counts: `routing.picks`, on the device.
        slots: How many there are, with any padding at the end.
    """

    def __init__(self, routing: Routing, counts: Tensor, alignment: int, slots: int) -> None:
        ids, self.slots = routing.ids.flatten(), slots
        self._shape, picks = routing.ids.shape, sum(routing.picks)
        order = torch.where(ids >= 0, ids, len(counts)).argsort(stable=True)[:picks]
        gaps = round_up(counts, alignment) - counts
        before = gaps.cumsum(0) - gaps
        places = torch.arange(picks, device=ids.device) + before[ids[order]]
        #: Each slot's pick. Padding has the first of a row that follows the last.
        self._picks = ids.new_full((slots,), len(ids)).scatter_(0, places, order)
        self._rows = self._picks // self._shape[1]
        #: The slots of each row in turn, and where each row's start among those.
        self._by_row = places[order.argsort()]
        each = (routing.ids >= 0).sum(1)
        self._starts = each.cumsum(0) - each

    def spread(self, rows: Tensor) -> Tensor:
        """Copy each row to its slots. A row of zeros must follow the last."""
        same_size = rows.view(torch.uint8) if rows.itemsize == 1 else rows
        return same_size.index_select(0, self._rows).view(rows.dtype)

    def spread_weights(self, weights: Tensor) -> Tensor:
        """From [rows, top_k] to [slots]."""
        return F.pad(weights.flatten(), (0, 1))[self._picks]

    def gather(self, slots: Tensor) -> Tensor:
        """Each row's sum of its slots."""
        if not len(self._starts):
            return slots[:0]
        return F.embedding_bag(self._by_row, slots, self._starts, mode="sum")

    def gather_weights(self, weights: Tensor) -> Tensor:
        """The reverse of `spread_weights`."""
        flat = weights.new_zeros(self._shape.numel() + 1).scatter_(0, self._picks, weights)
        return flat[:-1].view(self._shape)
