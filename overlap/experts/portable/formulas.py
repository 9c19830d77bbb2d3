"""The `Activation` of `activation.py` and its gradient, in Triton and in fp32.

`A` is a `Variant`. A NaN stays one everywhere, since that is how poisoned rows show.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def _sigmoid(x: tensor) -> tensor:
    root = tl.rsqrt(1 + tl.exp2(x * -1.44269504))  # one instruction, unlike a division
    return root * root


@triton.jit
def _softcap_at(x: tensor, cap: constexpr) -> tuple[tensor, tensor]:
    y = x * (1 / cap)
    # tanh(y). Near 0 the difference would lose its digits, so a series stands in there.
    series = y * (1 + y * y * (y * y * (2 / 15) - 1 / 3))
    share = tl.where(tl.abs(y) < 0.125, series, 2 * _sigmoid(2 * y) - 1)
    return cap * share, 1 - share * share


@triton.jit
def _function_at(x: tensor, A: constexpr) -> tuple[tensor, tensor]:
    """The value, and the derivative."""
    if A.gate_softcap != 0:  # which only silu has
        capped, by_capped = _softcap_at(x, A.gate_softcap)
        opening = _sigmoid(x * A.alpha)
        value = capped * opening
        slope = by_capped * opening + A.alpha * value * (1 - opening)
    elif A.function == "silu":
        opening = _sigmoid(x * A.alpha)
        value = x * opening
        slope = opening + A.alpha * value * (1 - opening)
    elif A.function == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.70710678)
        value = x * below
        slope = below + x * 0.39894228 * tl.exp2(x * x * -0.72134752)
    elif A.function == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2 y).
        opening = _sigmoid(x * (1.59576912 + 0.07135481 * x * x))
        value = x * opening
        slope = opening + value * (1 - opening) * (1.59576912 + 3 * 0.07135481 * x * x)
    elif A.function == "relu":
        value = tl.where(x < 0, 0.0, x)
        slope = tl.where(x > 0, 1.0, 0.0)
    else:
        tl.static_assert(A.function == "relu2")
        positive = tl.where(x < 0, 0.0, x)
        value = positive * positive
        slope = 2 * positive
    return value, slope


@triton.jit
def _gate_at(x: tensor, A: constexpr) -> tuple[tensor, tensor]:
    if A.limit == 0:
        value, slope = _function_at(x, A)
    elif A.clamps_result:
        value, slope = _function_at(x, A)
        slope = tl.where(value > A.limit, 0.0, slope)
        value = tl.where(value > A.limit, A.limit, value)
    else:
        value, slope = _function_at(tl.where(x > A.limit, A.limit, x), A)
        slope = tl.where(x > A.limit, 0.0, slope)
    return value, slope


@triton.jit
def _up_at(x: tensor, A: constexpr) -> tuple[tensor, tensor]:
    value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    if A.limit != 0:
        value = tl.where(x > A.limit, A.limit, tl.where(x < -A.limit, -A.limit, x))
        slope = tl.where(tl.abs(x) > A.limit, 0.0, slope)
    if A.up_softcap != 0:
        value, slope = _softcap_at(x, A.up_softcap)
    if A.offset != 0:
        value += A.offset
    return value, slope


@triton.jit
def activate(gate: tensor, up: tensor, weight: tensor, A: constexpr) -> tensor:
    """The activation, with the routing weight. `up` is not read unless it is gated."""
    if A.weights_input:
        gate, up = gate * weight, up * weight
    value = _gate_at(gate, A)[0]
    if A.gated:
        value *= _up_at(up, A)[0]
    if not A.weights_input:
        value *= weight
    return value


@triton.jit
def differentiate(
    grad: tensor, gate: tensor, up: tensor, weight: tensor, A: constexpr
) -> tuple[tensor, tensor, tensor]:
    """From the gradient of `activate`: those of `gate` and `up`, and the terms of `weight`'s."""
    before = weight if A.weights_input else 1.0
    value, by_gate = _gate_at(gate * before, A)
    by_up = tl.zeros_like(value)
    if A.gated:
        factor, slope = _up_at(up * before, A)
        by_gate, by_up, value = by_gate * factor, value * slope, value * factor
    by_weight = value
    if A.weights_input:
        by_weight = by_gate * gate + by_up * up if A.gated else by_gate * gate
    weighted = grad * weight
    return weighted * by_gate, weighted * by_up, grad * by_weight
