"""The router as one kernel in each pass."""

import ctypes
import functools
from ctypes import c_float, c_int, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from overlap.cuda import ELEMENTS, FRAME, Plan, Source, Stream, driver, fields_of
from overlap.router.reference import Picks, Rule, scores_of, weights_of

#: A token's picks take a lane each.
_MOST_PICKS = 32
_MOST_WARPS, _SHARED_BYTES, _BLOCKS_FOR_EACH_SM = 16, 96 * 1024, 2


class _Args(ctypes.Structure):
    _fields_ = (
        *fields_of(c_void_p, "logits bias mask ids weights scores load grad_weights grad_scores"),
        *fields_of(c_int, "tokens experts top_k sigmoid renormalize groups top_groups"),
        ("group_score_top", c_int),
        ("scale", c_float),
    )


class _Frame(NamedTuple):
    tokens: int
    #: In the backward pass, their gradient.
    logits: Tensor
    ids: Tensor
    scores: Tensor
    weights: Tensor | None = None
    bias: Tensor | None = None
    mask: Tensor | None = None
    load: Tensor | None = None
    grad_weights: Tensor | None = None
    grad_scores: Tensor | None = None


@functools.cache
def route_source(dtype: torch.dtype, backward: bool) -> Source:
    """The variant of `route.cu`."""
    defines = (("ELEMENT", ELEMENTS[dtype]), ("BACKWARD", int(backward)))
    return Source("router/route.cu", "route", _Args, defines)


@functools.lru_cache(maxsize=256)
def _plan(
    rule: Rule, experts: int, dtype: torch.dtype, device: torch.device, backward: bool
) -> Plan:
    plan, stream, warp_bytes = Plan(device), Stream.of_caller(device), 4 * (experts + rule.groups)
    warps = min(_MOST_WARPS, (_SHARED_BYTES - 4 * experts) // warp_bytes)
    plan.launch(
        route_source(dtype, backward), stream, blocks=_BLOCKS_FOR_EACH_SM * stream.sms,
        threads=32 * warps, shared_bytes=4 * experts + warps * warp_bytes, experts=experts,
        **rule._asdict(), **{name: getattr(FRAME, name) for name in _Frame._fields},
    )  # fmt: skip
    return plan


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rule: Rule, logits: Tensor, bias: Tensor | None, mask: Tensor | None
    ) -> tuple[Tensor, ...]:
        tokens, experts = logits.shape
        ids = logits.new_empty((tokens, rule.top_k), dtype=torch.int64)
        weights = logits.new_empty((tokens, rule.top_k), dtype=torch.float32)
        scores, load = weights.new_empty((tokens, experts)), ids.new_zeros(experts)
        frame = _Frame(tokens, logits, ids, scores, weights, bias, mask, load)
        _plan(rule, experts, logits.dtype, logits.device, False).run(frame)
        ctx.rule = rule
        ctx.save_for_backward(logits, ids, scores)
        ctx.set_materialize_grads(False)
        return ids, weights, scores, load

    @staticmethod
    def backward(
        ctx: Any, _: None, grad_weights: Tensor | None, grad_scores: Tensor | None, __: None
    ) -> tuple[Tensor | None, ...]:
        logits, ids, scores = ctx.saved_tensors
        if torch.is_grad_enabled():
            return (
                None,
                _differentiable(ctx.rule, logits, ids, grad_weights, grad_scores),
                None,
                None,
            )
        grad = torch.empty_like(logits)
        given = (
            None if part is None else part.contiguous() for part in (grad_weights, grad_scores)
        )
        frame = _Frame(len(ids), grad, ids, scores, None, None, None, None, *given)
        _plan(ctx.rule, scores.shape[1], grad.dtype, grad.device, True).run(frame)
        return None, grad, None, None


def _differentiable(
    rule: Rule, logits: Tensor, ids: Tensor, *grads: Tensor | None
) -> Tensor | None:
    """The same gradient by autograd, for `create_graph=True`."""
    scores = scores_of(rule, logits)
    weights = weights_of(rule, scores, ids.clamp(min=0), ids[:, 0] >= 0)
    pairs = [
        (out, grad) for out, grad in zip((weights, scores), grads, strict=True) if grad is not None
    ]
    if not pairs:
        return None
    outputs, given = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, logits, given, create_graph=True)[0]


def can_fuse(rule: Rule, logits: Tensor, bias: Tensor | None, mask: Tensor | None) -> bool:
    """Whether the kernel takes these arguments."""
    device = logits.device
    return (
        type(logits) is Tensor
        and device.type == "cuda"
        and driver.capability(device) >= (8, 0)
        and logits.dim() == 2
        and logits.dtype in ELEMENTS
        and rule.top_k <= _MOST_PICKS
        and (bias is None or (bias.dtype, bias.device) == (torch.float32, device))
        and (
            mask is None
            or (mask.dtype, mask.device, mask.shape) == (torch.bool, device, logits.shape[:1])
        )
    )


def route_fused(rule: Rule, logits: Tensor, bias: Tensor | None, mask: Tensor | None) -> Picks:
    """`reference.route`. Of equal scores it takes the lowest id."""
    mask = None if mask is None else mask.contiguous()
    return Picks(*_Route.apply(rule, logits.contiguous(), bias, mask))
