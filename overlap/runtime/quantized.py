"""A layer's FP8 weights, made again only when its parameters have changed."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from overlap._torch_private import writes_to
from overlap.cuda import Stream, capturing
from overlap.experts import Path, Weights

#: A prime, so that the samples move through the columns from row to row.
_SAMPLE_STRIDE = 251


class QuantizedWeights:
    """No one sign of a change is enough, so there are three.

    - `forget` is called after an optimizer step or a load.
    - PyTorch counts the writes to a parameter, but not those through `.data`, `to_local` or FSDP2.
    - Samples from every row are kept, and compared on the device. If they differ, the FP8 weights
      are written again in place, since the host does not know of it.
    """

    def __init__(self) -> None:
        self._calls = 0
        self.forget()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a module has other parameters."""
        return type(self), ()

    def forget(self) -> None:
        """Free them. The next call makes new ones."""
        self._quantized: tuple[Tensor, ...] = ()
        self._made_for: object = None
        self._samples: Tensor | None = None

    def of(self, module: nn.Module, masters: Weights, path: Path) -> "CallWeights":
        """For these weights, which come from the module's parameters."""
        matrices, device = (masters.gate_up.detach(), masters.down.detach()), masters.down.device
        assert path.quantize is not None
        if capturing(device):  # no sign would reach a replay
            return CallWeights(path.quantize(*matrices), lambda: None)
        writes = [(id(parameter), writes_to(parameter)) for parameter in module.parameters()]
        made_for = (writes, path.name, device, Stream.current(device).queue, masters.down.dtype)
        if made_for != self._made_for:
            self.forget()
        self._made_for = made_for
        self._update(matrices, path)
        call, first = self._calls, weakref.ref(self._quantized[0])

        def restore() -> None:
            if self._calls != call and self._quantized and self._quantized[0] is first():
                self._update(matrices, path)

        return CallWeights(self._quantized, restore)

    # What is made while a model is evaluated may be saved for the next backward pass.
    @torch.inference_mode(False)
    @torch.no_grad()
    def _update(self, matrices: tuple[Tensor, Tensor], path: Path) -> None:
        assert path.quantize is not None
        with torch.autocast(matrices[0].device.type, enabled=False):
            samples = torch.cat([_sample(stack) for stack in matrices]).view(torch.uint8)
            changed = None if self._samples is None else (samples != self._samples).any()
            self._quantized = path.quantize(*matrices, self._quantized, changed)
        self._samples, self._calls = samples, self._calls + 1


class CallWeights(NamedTuple):
    """One call's."""

    #: `Weights.quantized`.
    tensors: tuple[Tensor, ...]
    #: For the backward pass. A later call may have had other weights, such as a teacher's.
    restore: Callable[[], None]


def _sample(matrices: Tensor) -> Tensor:
    if matrices.mT.is_contiguous():
        matrices = matrices.mT
    return matrices.reshape(-1)[:: max(1, min(_SAMPLE_STRIDE, matrices.shape[2] - 1))]
