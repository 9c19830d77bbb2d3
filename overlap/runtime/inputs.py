"""Whether a layer's backward pass can read its input where it lies."""

from torch import Tensor

from overlap._torch_private import write_counter, writes_to


class InputWatch:
    """On several ranks a caller may change `x` in place after the call, as in `x += experts(x)`.

    So a layer saves a copy, until a backward pass has found that its caller leaves `x` alone.
    """

    def __init__(self) -> None:
        self.copies, self._changed = True, False

    def watch(self, x: Tensor) -> tuple[Tensor, int]:
        """What `judge` takes in the call's backward pass. It does not hold `x`."""
        return write_counter(x), writes_to(x)

    def judge(self, counter: Tensor, writes: int) -> None:
        """One change is enough for the layer to copy from then on."""
        self._changed |= writes_to(counter) != writes
        self.copies = self._changed
