"""A layer's FP8 weights, made again only when its parameters have changed."""

import torch
from torch import Tensor, nn

from overlap import experts
from overlap._torch_private import writes_to


class QuantizedWeights:
    """No one sign of a change is enough, so there are three.

    - `forget` is called after an optimizer step or a load.
    - PyTorch counts the writes to a parameter, but not those through `.data`, `to_local` or FSDP2.
    - The sum of each row is kept and compared, which shows nearly all of those.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Free them. The next call makes new ones."""
        self._quantized: tuple[Tensor, ...] = ()
        self._writes: list[tuple[int, int]] = []
        self._sums: list[Tensor] = []

    # What is made while a model is evaluated may be saved for the next backward pass.
    @torch.inference_mode(False)
    @torch.no_grad()
    def of(self, module: nn.Module, gate_up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
        """`Weights.quantized` for these matrices, which come from the module's parameters."""
        writes = [(id(parameter), writes_to(parameter)) for parameter in module.parameters()]
        sums = [matrices.sum(2, dtype=torch.float32) for matrices in (gate_up, down)]
        if writes != self._writes or not all(map(_same, sums, self._sums)):
            self.forget()
            with torch.autocast(down.device.type, enabled=False):
                self._quantized = experts.quantize_weights(gate_up, down)
            self._writes, self._sums = writes, sums
        return self._quantized


def _same(now: Tensor, then: Tensor) -> bool:
    return now.device == then.device and torch.equal(now, then)
