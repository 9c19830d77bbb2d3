"""What lies between an expert's two projections."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from overlap.config_errors import not_one_of

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def _softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap else x


class Activation(NamedTuple):
    """`function(gate) * (up + offset)`, where `gate` and `up` are the first projection's output.

    Attributes:
        function: `silu`, `gelu`, `gelu_tanh`, `relu`, or `relu2`, which is the square of `relu`.
        gated: If not, the projection has no `up`, and the result is `function(gate)`.
        limit: `gate` is clamped from above to this, and `up` from both sides.
        alpha: `silu` becomes `gate * sigmoid(alpha * gate)`.
        offset: Is added to `up`, after the clamp.
        interleaved: Whether the projection's outputs alternate. Otherwise all of `gate` is first.
        clamps_result: Whether `limit` is for `function(gate)`, and not for `gate`.
        weights_input: Whether a pick's weight multiplies the expert's input, and not its output.
        gate_softcap: Unless it is 0, `silu` becomes `cap * tanh(gate / cap) * sigmoid(gate)`.
        up_softcap: Unless it is 0, `up` becomes `cap * tanh(up / cap)`.
    """

    function: str = "silu"
    gated: bool = True
    limit: float = math.inf
    alpha: float = 1.0
    offset: float = 0.0
    interleaved: bool = False
    clamps_result: bool = False
    weights_input: bool = False
    gate_softcap: float = 0.0
    up_softcap: float = 0.0

    def __call__(self, preactivation: Tensor) -> Tensor:
        """From [picks, 2I], or [picks, I] if it is not gated, to [picks, I]."""
        if not self.gated:
            return self._of_gate(preactivation)
        if self.interleaved:
            gate, up = preactivation[:, ::2], preactivation[:, 1::2]
        else:
            gate, up = preactivation.chunk(2, dim=1)
        if self.limit != math.inf:
            up = up.clamp(-self.limit, self.limit)
        up = _softcap(up, self.up_softcap)
        return self._of_gate(gate) * (up + self.offset if self.offset else up)

    def _of_gate(self, gate: Tensor) -> Tensor:
        if self.limit != math.inf and not self.clamps_result:
            gate = gate.clamp(max=self.limit)
        if self.alpha == 1 and not self.gate_softcap:
            result = FUNCTIONS[self.function](gate)
        else:
            result = _softcap(gate, self.gate_softcap) * torch.sigmoid(self.alpha * gate)
        return result.clamp(max=self.limit) if self.clamps_result else result

    def weighted(self, preactivation: Tensor, weight: Tensor) -> Tensor:
        """With the picks' weights, which are [picks, 1]."""
        return self(preactivation * weight) if self.weights_input else self(preactivation) * weight

    def __str__(self) -> str:
        changed = [
            f"{name}={value}"
            for name, value, usual in zip(self._fields, self, SWIGLU, strict=True)
            if value != usual and name != "function"
        ]
        return f"{self.function}({', '.join(changed)})" if changed else self.function


class OwnActivation(NamedTuple):
    """A model's own code, where no `Activation` computes the same."""

    call: Callable[[Tensor], Tensor]

    def weighted(self, preactivation: Tensor, weight: Tensor) -> Tensor:
        """As `Activation.weighted`."""
        return self.call(preactivation) * weight

    def __str__(self) -> str:
        return "the model's own"


AnyActivation = Activation | OwnActivation

SWIGLU = Activation()
#: Those that a name stands for.
ACTIVATIONS = {
    **{name: Activation(name) for name in ("silu", "gelu", "gelu_tanh", "relu")},
    "relu2": Activation("relu2", gated=False),
}


def _fault(given: Activation, biased: bool) -> str | None:
    if not isinstance(given.function, str) or given.function not in FUNCTIONS:
        return f"function {not_one_of(given.function, FUNCTIONS)}"
    for name, value, usual in zip(given._fields[1:], given[1:], SWIGLU[1:], strict=True):
        if isinstance(usual, bool) != isinstance(value, bool) or not isinstance(value, Real):
            return f"{name} must be a {type(usual).__name__}, not {value!r}"
    if not given.limit > 0 or not math.isfinite(given.alpha) or not math.isfinite(given.offset):
        return "limit must be positive, and alpha and offset finite"
    if not all(0 <= cap < math.inf for cap in (given.gate_softcap, given.up_softcap)):
        return "a softcap must be positive and finite, or 0 for none"
    if given.limit != math.inf and (given.gate_softcap or given.up_softcap):
        return "limit cannot go with a softcap"
    for name in ("alpha", "gate_softcap"):
        if getattr(given, name) != getattr(SWIGLU, name) and given.function != "silu":
            return f"{name} is for silu, not for {given.function}"
    if not given.gated and (given.offset or given.interleaved or given.up_softcap):
        return "offset, interleaved and up_softcap need gated=True"
    if given.weights_input and biased:
        return "weights_input cannot go with biases"
    return None


def activation_of(given: object, biased: bool, error: type[Exception]) -> Activation:
    """What a user's argument stands for. Raises `error` if that is nothing."""
    if isinstance(given, str) and given in ACTIVATIONS:
        return ACTIVATIONS[given]
    if not isinstance(given, Activation):
        raise error(f"activation {not_one_of(given, ACTIVATIONS)}; or give an overlap.Activation")
    if fault := _fault(given, biased):
        raise error(f"activation: {fault}")
    return given
