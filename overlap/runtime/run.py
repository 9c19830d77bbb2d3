"""A call of a module's experts, from its arguments to the autograd function."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap import experts
from overlap._torch_private import unseen_by_selective_checkpointing, weight_to_local
from overlap.cuda import aligned
from overlap.errors import InputError
from overlap.runtime import decoding
from overlap.runtime.engine import as_sent
from overlap.runtime.function import ExpertParallel, Layer
from overlap.runtime.sharding import Sharded, local, require_one_dtype
from overlap.runtime.spec import spec_of
from overlap.runtime.tensor_parallel import Share


def check_input(device: torch.device, x: Tensor, hidden: int, weight: Tensor) -> None:
    """Raise if the last dimension, the device or the dtype of `x` does not fit the weights."""
    if not isinstance(x, Tensor) or x.shape[-1:] != (hidden,):
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"x must be [..., {hidden}], not {got}")
    if x.is_meta and weight.is_meta:
        return
    if not x.device == weight.device == device:
        raise InputError(
            f"x is on {x.device} and the weights are on {weight.device}, but both must be on "
            f"the runtime's device, {device}"
        )
    if x.dtype != weight.dtype and not (
        torch.is_autocast_enabled(device.type) and x.is_floating_point()
    ):
        raise InputError(
            f"x is {x.dtype}, but the weights are {weight.dtype}: cast one, or use autocast"
        )


def _prepare(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    mine = weight_to_local(parameter) if isinstance(parameter, DTensor) else parameter
    if mine.dtype is not parameter.dtype:
        require_one_dtype(parameter, mine)
    if mine.dtype is not dtype:
        mine = mine.to(dtype)
    if mine.is_contiguous() or mine.dim() != 3 or not mine.mT.is_contiguous():
        return aligned(mine)
    return aligned(mine.mT).mT  # the kernels read transposed matrices as they are


def run_experts(
    module: nn.Module,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: experts.Weights,
    shared: experts.Weights | None = None,
    share: Share | None = None,
) -> Tensor:
    """Dispatch, experts and combine. `shared` is one more expert, for all but padding.

    With a `share`, the tokens are this rank's share already.
    """
    mark = Sharded.on(module)
    check_input(mark.engine.device, x, weights.down.shape[1], weights.down)
    if x.is_meta:
        return torch.empty_like(x)
    engine = mark.engine
    if share is not None:
        shared = shared and shared.map(share.dense)
    elif mark.same_tokens or type(x) is DTensor:
        engine.check_picks(x, topk_ids, topk_weights)
        share = Share(x, mark.same_tokens)
        x, topk_ids, topk_weights = map(share.take, (x, topk_ids, topk_weights))
        return share.give(run_experts(module, x, topk_ids, topk_weights, weights, shared, share))
    if engine.joining is not None:
        engine.joining(module, x, topk_ids)
    if module not in engine.modules:  # a copy of a module comes here without `mark`
        engine.modules.add(module)
    if torch.is_autocast_enabled(engine.device_type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(engine.device_type))
    x = engine.checked(x, topk_ids, topk_weights)
    masters, cache, prepare = weights, mark.quantized, partial(_prepare, dtype=x.dtype)
    weights, shared = weights.map(prepare), shared and shared.map(prepare)
    spec = spec_of(
        engine,
        weights,
        shared,
        mark.num_experts,
        topk_ids.shape[1],
        cache is not None,
        mark.grad_scale(share.ranks if share else ()),
    )
    mark.path = spec.path
    if x.shape[0] <= spec.few_tokens and decoding.takes(spec):
        return decoding.run(spec, mark.number, x, topk_ids, topk_weights, weights)
    tokens = as_sent(x, topk_ids, topk_weights)
    parameters = (*weights.tensors(), *(shared.tensors() if shared else ()))
    inputs = (x, tokens.ids, tokens.weights, *parameters)
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs)
    with unseen_by_selective_checkpointing():
        quantized = cache.of(module, masters.map(local), spec.path) if cache else None
        leaves = [one if isinstance(one, nn.Parameter) else None for one in masters[:2]]
        layer = Layer(
            spec, mark.number, weights.activation, needs_grad, quantized, mark.inputs, leaves
        )
        return ExpertParallel.apply(layer, *inputs)
