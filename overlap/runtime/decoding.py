"""A call with few tokens and no gradients, on a single rank.

In decoding the host takes longer than the kernels. With nothing to exchange and nothing to keep,
such a call needs no schedule and no autograd function, so it is one launch plan.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from overlap._torch_private import profiling
from overlap.a2a import Counting, LocalTransport
from overlap.cuda import FRAME, Plan
from overlap.experts import Batch, Shape, Split, Weights, own_rows_only
from overlap.experts.few_tokens import FewTokensForward
from overlap.runtime.engine import as_sent
from overlap.runtime.passes import announce
from overlap.runtime.spec import LayerSpec
from overlap.schedulers import tracing


class _Frame(NamedTuple):
    counting: Counting
    routed: FewTokensForward


def takes(spec: LayerSpec) -> bool:
    """Of a call with few tokens. An observed one keeps its schedule, whose steps have names."""
    plain = spec.shared_path is None and not spec.codec.travel_packed
    alone, observed = spec.engine.transport.ranks == 1, tracing.current is not None or profiling()
    return plain and alone and not (torch.is_grad_enabled() or observed)


def _lower(
    transport: LocalTransport, counting: Counting, weights: Weights, spec: LayerSpec
) -> tuple[Plan, Shape, Batch]:
    plan, stream = Plan(transport.device), spec.engine.inline.compute
    shape, batch = own_rows_only(weights, *counting.ids.shape)
    # With a capacity the host reads no counts, so the first projection can look for bad ids itself.
    check = {"fault": transport.fault, "layer": FRAME.counting.layer} if counting.capacity else {}
    if not check:
        transport.lower_count(plan, stream, counting.cut, FRAME.counting, False)
    FewTokensForward.lower(plan, stream, shape, FRAME.routed, 0, **check)
    return plan, shape, batch


def run(
    spec: LayerSpec, layer: int, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, weights: Weights
) -> Tensor:
    """Each token's weighted sum over its picks. The arguments have been checked."""
    tokens = as_sent(x, topk_ids, topk_weights, widens=topk_weights.dtype is not x.dtype)
    engine, ids, picked = spec.engine, tokens.ids, tokens.weights
    transport, capacity = engine.transport, bool(engine.config.capacity_factor)
    assert isinstance(transport, LocalTransport) and ids is not None and picked is not None
    with engine.running():
        announce(engine, layer, False, spec.num_experts, spec.row, waits=not capacity)
        counting = transport.counting(ids, spec.num_experts, layer, False, capacity)
        key = (x.shape[0], transport.counted.event)
        plan, shape, batch = spec.decoding.get(key, _lower, transport, counting, weights, spec)
        y = torch.empty_like(x)
        routed = FewTokensForward(
            shape, weights, batch, Split(x), Split(ids), Split(picked), Split(y)
        )
        plan.run(_Frame(counting, routed))
        if not capacity:
            transport.checked_counts(counting)
    return y
