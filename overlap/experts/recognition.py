"""Finds the `Activation` that a model's own code computes, by calling that code on sample values.

Names and classes would mislead: the same SwiGLU is written in a dozen ways, and a subclass may
change it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product

import torch
from torch import Tensor

from overlap.experts.activation import FUNCTIONS, Activation, AnyActivation, OwnActivation

Code = Callable[[Tensor], Tensor]
#: The code's result for one value of `gate` and one of `up`.
Probe = Callable[[float, float], float]

#: Beyond any limit that could matter in 16 bits.
_HUGE = 2.0**20
#: Well inside any limit. The code may work in fp32, so the tolerance allows for that.
_SMALL, _TOLERANCE = 0.25, 2e-5
#: So small that a softcap leaves it as it is.
_TINY = 2.0**-20
_SAMPLES = 2**13


def _value(code: Code, width: int, like: Activation, gate: float, up: float) -> float:
    pair = torch.tensor([gate, up] if like.gated else [gate], dtype=torch.float64, device="cpu")
    row = pair.repeat(width) if like.interleaved else pair.repeat_interleave(width)
    return float(code(row[None])[0, 0])


def _tidy(value: float) -> float:
    """Without the noise of measuring it."""
    return round(float(f"{value:.6g}"), 6) + 0.0


def _candidates(at: Probe, layout: Activation) -> Iterator[Activation]:
    """The numbers follow from a few values. Only the function's name has to be tried."""
    if layout.gated:
        at_zero = at(_SMALL, 0)
        of_gate = (at(_SMALL, _SMALL) - at_zero) / _SMALL
        if not of_gate:
            return
        offset = at_zero / of_gate
        limit = at(_SMALL, _HUGE) / of_gate - offset
    else:
        of_gate, offset, limit = at(_SMALL, 0), 0, at(_HUGE, 0)
    limit = math.inf if limit > _HUGE / 2 else _tidy(limit)
    if not limit > 0:
        return
    base = layout._replace(limit=limit, offset=_tidy(offset))
    shapes = [base._replace(function=function) for function in FUNCTIONS]
    if 0 < of_gate < _SMALL:
        shapes.append(base._replace(alpha=_tidy(math.log(of_gate / (_SMALL - of_gate)) / _SMALL)))
    for shape, after in product(shapes, (False, True)[: 1 + (limit != math.inf)]):
        yield shape._replace(clamps_result=after)


def _softcapped(at: Probe, layout: Activation) -> Iterator[Activation]:
    """Each cap is what its factor comes to for a huge input, where the sigmoid is 1."""
    if layout.gated and (of_gate := at(_HUGE, _TINY) / _TINY):
        ends = of_gate, at(_HUGE, _HUGE) / of_gate
        gate, up = (_tidy(end) if 0 < end < _HUGE / 2 else 0.0 for end in ends)
        yield layout._replace(gate_softcap=gate, up_softcap=up)


def _with_gradient(code: Code, samples: Tensor) -> tuple[Tensor, Tensor]:
    leaf = samples.clone().requires_grad_()
    result = code(leaf.clone())  # the code may work in place
    return result.detach().double(), torch.autograd.grad(result.sum(), leaf)[0]


def _agree(ours: Tensor, theirs: Tensor, scale: Tensor) -> bool:
    close = ours.shape == theirs.shape
    return close and bool(((ours - theirs).abs() <= _TOLERANCE * (scale + theirs.abs())).all())


def _search(code: Code, width: int, gated: bool) -> Activation | None:
    columns, random = (1 + gated) * width, torch.Generator("cpu").manual_seed(0)
    sizes = torch.logspace(-1, 4, 6, dtype=torch.float64, device="cpu")
    sizes = sizes.repeat_interleave(-(-_SAMPLES // (6 * columns)))[:, None]
    noise = torch.randn(len(sizes), columns, generator=random, dtype=torch.float64, device="cpu")
    samples = (noise * sizes).float().double()
    theirs = _with_gradient(code, samples)
    for interleaved in (False, True)[: 1 + gated]:
        layout = Activation(gated=gated, interleaved=interleaved)
        at = partial(_value, code, width, layout)
        for one in chain(_candidates(at, layout), _softcapped(at, layout)):
            pairs = zip(_with_gradient(one.__call__, samples), theirs, strict=True)
            if all(_agree(*pair, sizes) for pair in pairs):
                return one
    return None


@torch.inference_mode(False)
@torch.enable_grad()
def recognise(code: Code, width: int, gated: bool) -> AnyActivation:
    """`code` gives `width` columns. It stays in use unless its values and gradients are matched."""
    try:
        with torch.random.fork_rng(devices=[]):
            return _search(code, width, gated) or OwnActivation(code)
    except (RuntimeError, TypeError, ValueError, AssertionError):  # it cannot take such samples
        return OwnActivation(code)
