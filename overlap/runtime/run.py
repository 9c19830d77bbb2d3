"""A call of a module's experts, from its arguments to the autograd function."""

import torch
from torch import Tensor, nn

from overlap import experts
from overlap._torch_private import unseen_by_selective_checkpointing
from overlap.cuda import aligned
from overlap.errors import InputError
from overlap.fp8 import packed_width
from overlap.runtime.function import ExpertParallel, Recipe
from overlap.runtime.sharding import Sharded, local
from overlap.schedulers import costs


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
    casts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
    if x.dtype != weight.dtype and not casts:
        raise InputError(
            f"x is {x.dtype}, but the weights are {weight.dtype}: cast one, or use autocast"
        )


def _costs(mark: Sharded, x: Tensor, weights: experts.Weights, top_k: int) -> costs.Layer:
    (count, hidden, intermediate), engine = weights.down.shape, mark.engine
    in_fp8, back = mark.quantized is not None, hidden * x.itemsize
    out = packed_width(hidden) if engine.config.packs_rows(in_fp8) else back
    ranks = engine.transport.ranks
    return costs.Layer(hidden, intermediate, top_k, count, ranks, out, back, in_fp8)


def run_experts(
    module: nn.Module,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: experts.Weights,
    shared: experts.Weights | None = None,
) -> Tensor:
    """Dispatch, experts and combine. `shared` is one more expert, for all but padding."""
    mark = Sharded.on(module)
    check_input(mark.engine.device, x, weights.down.shape[1], weights.down)
    if x.is_meta:
        return torch.empty_like(x)
    engine = mark.engine
    engine.modules.add(module)  # a copy of a module comes here without `mark`
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    tokens = engine.tokens(x, topk_ids, topk_weights)
    kernels, tile = engine.config.kernels, engine.config.gemm_tile

    def prepare(parameter: Tensor) -> Tensor:
        mine = local(parameter).to(x.dtype)
        # Transposed weights stay as they are: the PyTorch path takes them without a copy.
        return mine if mine.dim() == 3 and mine.mT.is_contiguous() else aligned(mine)

    masters, fp8 = weights, mark.quantized is not None
    weights, shared = weights.map(prepare), shared and shared.map(prepare)
    inputs = (*tokens.tensors(), *weights.tensors(), *(shared.tensors() if shared else ()))
    mark.path = path = experts.choose(weights, topk_ids.shape[1], kernels, fp8=fp8, tile=tile)
    with unseen_by_selective_checkpointing():
        cache = mark.quantized
        quantized = cache.of(module, masters.map(local), path) if cache else None
        call = engine.plan(
            tokens,
            layer=mark.number,
            experts=mark.num_experts,
            choice=engine.choose(_costs(mark, x, weights, topk_ids.shape[1]), len(x)),
            grad=torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs),
            counts=path.forward.needs_counts,
            fp8_experts=fp8,
        )
        shared_path = experts.choose(shared, 1, kernels, tile=tile) if shared else None
        recipe = Recipe(call, path, shared_path, weights.gate, mark.grad_scale, quantized)
        y = ExpertParallel.apply(recipe, *inputs)
        call.plan.confirm()
    return y
