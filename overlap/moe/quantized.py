"""A layer's FP8 weights, made again only when its parameters have changed."""

import torch
from torch import Tensor, nn

from overlap import experts, fp8
from overlap._torch_private import writes_to


class QuantizedWeights:
    """No one sign of a change is enough, so there are three.

    - `forget` is called after an optimizer step or a load, which FSDP2 hides from the second.
    - PyTorch counts the writes to each parameter, except those that go through `.data`.
    - One row in 128 is kept and compared, which shows any update of a whole matrix.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Free them. The next call makes new ones."""
        self._quantized: tuple[Tensor, ...] = ()
        self._writes: list[tuple[int, int]] = []
        self._samples: list[Tensor] = []

    # What is made while a model is evaluated may be saved for the next backward pass.
    @torch.inference_mode(False)
    @torch.no_grad()
    def of(self, module: nn.Module, gate_up: Tensor, down: Tensor) -> tuple[Tensor, ...]:
        """`Weights.quantized` for these matrices, which come from the module's parameters."""
        writes = [(id(parameter), writes_to(parameter)) for parameter in module.parameters()]
        samples = [matrices[:, :: fp8.TILE] for matrices in (gate_up, down)]
        if writes != self._writes or not all(map(_same, samples, self._samples)):
            self.forget()
            with torch.autocast(down.device.type, enabled=False):
                self._quantized = experts.quantize_weights(gate_up, down)
            self._writes, self._samples = writes, [sample.clone() for sample in samples]
        return self._quantized


def _same(now: Tensor, then: Tensor) -> bool:
    return (now.device, now.dtype) == (then.device, then.dtype) and torch.equal(now, then)
