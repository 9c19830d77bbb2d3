"""`Runtime.experts`: the layer's call, on weights that no module of ours holds."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap import experts
from overlap.a2a.header import CALLERS_WEIGHTS
from overlap.errors import InputError
from overlap.runtime.address import Address
from overlap.runtime.compiled import traced
from overlap.runtime.engine import Engine
from overlap.runtime.run import run_experts
from overlap.runtime.sharding import Sharded


class CallersWeights:
    """Runs such calls. They count as one layer for each number of experts."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._layers = engine, dict[int, nn.Module]()
        self._address = Address(self)

    def run(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, weights: experts.Weights
    ) -> Tensor:
        """For weights from `checked`."""
        if torch.compiler.is_dynamo_compiling() and not isinstance(x, DTensor):
            return traced(self._address, x, topk_ids, topk_weights, weights)
        return self._run(x, topk_ids, topk_weights, weights)

    @torch.compiler.disable
    def _run(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, weights: experts.Weights
    ) -> Tensor:
        return run_experts(self.layer_of(weights), x, topk_ids, topk_weights, weights)

    def layer_of(self, weights: experts.Weights) -> nn.Module:
        """The module whose mark such a call has."""
        count = len(weights.down) * self._engine.transport.ranks
        if (layer := self._layers.get(count)) is None:
            self._engine.local_experts(count)
            layer = self._layers[count] = nn.Module()
            Sharded(self._engine, count, CALLERS_WEIGHTS).attach(layer)
        return layer


def checked(activation: object, **tensors: Tensor | None) -> experts.Weights:
    """The keywords are the first four fields of the result."""
    given = {k: v for k, v in tensors.items() if v is not None or not k.endswith("bias")}
    plain = {name: _plain(name, value) for name, value in given.items()}
    down = plain["down"]
    if down.dim() != 3 or not down.numel():
        raise InputError(f"down must be [experts, hidden, intermediate], not {list(down.shape)}")
    count, hidden, width = down.shape
    formula = experts.activation_of(activation, len(plain) > 2, InputError)
    outputs = (1 + formula.gated) * width
    shapes = {
        "gate_up": (count, outputs, hidden),
        "down": down.shape,
        "gate_up_bias": (count, outputs),
        "down_bias": (count, hidden),
    }
    for name, tensor in plain.items():
        if tensor.shape != shapes[name]:
            raise InputError(
                f"down is {list(down.shape)}, so {name} must be {list(shapes[name])}, not "
                f"{list(tensor.shape)}"
            )
        if tensor.dtype != down.dtype or tensor.device != down.device:
            raise InputError(
                f"{name} is {tensor.dtype} on {tensor.device}, but down is {down.dtype} on "
                f"{down.device}"
            )
    biases = plain.get("gate_up_bias"), plain.get("down_bias")
    return experts.Weights(plain["gate_up"], down, *biases, formula)


def _plain(name: str, value: object) -> Tensor:
    if isinstance(value, DTensor):
        raise InputError(f"{name} must hold this rank's experts alone: pass its to_local()")
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
    return value
