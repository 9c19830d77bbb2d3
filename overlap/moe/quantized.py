"""A layer's FP8 weights, made again only when its parameters have changed."""

import torch
from torch import Tensor, nn

from overlap._torch_private import writes_to
from overlap.cuda import capturing
from overlap.experts import Path, Weights


class QuantizedWeights:
    """No one sign of a change is enough, so there are three.

    - `forget` is called after an optimizer step or a load.
    - PyTorch counts the writes to a parameter, but not those through `.data`, `to_local` or FSDP2.
    - One number of each row, along the diagonals, is kept and compared on the device.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Free them. The next call makes new ones."""
        self._quantized: tuple[Tensor, ...] = ()
        self._made_for: object = None
        self._samples: Tensor | None = None

    # What is made while a model is evaluated may be saved for the next backward pass.
    @torch.inference_mode(False)
    @torch.no_grad()
    def of(self, module: nn.Module, masters: Weights, path: Path) -> tuple[Tensor, ...]:
        """`Weights.quantized` for these weights, which come from the module's parameters."""
        assert path.quantize is not None
        matrices, device = (masters.gate_up, masters.down), masters.down.device
        with torch.autocast(device.type, enabled=False):
            if capturing(device):
                return path.quantize(*matrices)  # no sign would reach a replay
            writes = [(id(parameter), writes_to(parameter)) for parameter in module.parameters()]
            made_for = (writes, path.name, device, masters.down.dtype)
            if made_for != self._made_for:
                self.forget()
            samples = torch.cat([_diagonals(stack) for stack in matrices]).view(torch.uint8)
            changed = None if self._samples is None else (samples != self._samples).any()
            self._quantized = path.quantize(*matrices, self._quantized, changed)
        self._made_for, self._samples = made_for, samples
        return self._quantized


def _diagonals(matrices: Tensor) -> Tensor:
    if matrices.mT.is_contiguous():
        matrices = matrices.mT
    return matrices.reshape(-1)[:: max(1, matrices.shape[2] - 1)]
