"""Expert weights that are spread over the ranks, and the modules that hold them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from overlap import experts
from overlap._torch_private import unseen_by_selective_checkpointing
from overlap.errors import ConfigError, InputError
from overlap.fp8 import packed_width
from overlap.moe.engine import dense
from overlap.moe.function import ExpertParallel, Recipe
from overlap.moe.quantized import QuantizedWeights
from overlap.schedulers import costs

if TYPE_CHECKING:
    from overlap.runtime import Runtime

_ATTRIBUTE = "_overlap"


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def spread(mine: Tensor, runtime: "Runtime") -> Tensor:
    """This rank's experts as a part of the global tensor."""
    if runtime.mesh is None:
        return mine
    return DTensor.from_local(mine, runtime.mesh["ep"], [Shard(0)], run_check=False)


@dataclass
class Sharded:
    """Marks a module all of whose parameters are experts, and runs them."""

    runtime: "Runtime"
    num_experts: int
    #: The layer's number in the tags.
    number: int
    #: How the last call ran the experts, and why.
    path: experts.Path | None = None
    #: The module has its own forward pass, and does not go through `run`.
    users_own: bool = False
    #: None unless the experts run in FP8.
    quantized: QuantizedWeights | None = None

    @staticmethod
    def mark(
        module: nn.Module, runtime: "Runtime", num_experts: int, expert_dtype: str = "bf16"
    ) -> "Sharded":
        """Attach a new mark to `module`."""
        sharded = Sharded(runtime, num_experts, runtime.engine.number_layer())
        if expert_dtype == "fp8":
            sharded.quantized = QuantizedWeights()
            module.register_load_state_dict_post_hook(forget_quantized)
        setattr(module, _ATTRIBUTE, sharded)
        module.register_state_dict_pre_hook(_check_before_saving)
        runtime.engine.modules.add(module)
        return sharded

    @staticmethod
    def of(module: nn.Module) -> "Sharded | None":
        """The mark of `module` itself."""
        return vars(module).get(_ATTRIBUTE)

    @property
    def grad_scale(self) -> float:
        """An expert sees the losses of all its group's ranks. DDP's convention is their mean."""
        return 1 / self.runtime.ep_size if self.runtime.config.expert_grads == "mean" else 1.0

    def check_input(self, x: Tensor, hidden: int, weight: Tensor) -> None:
        """Raise if the last dimension, the device or the dtype of `x` does not fit the weights."""
        if not isinstance(x, Tensor) or x.shape[-1:] != (hidden,):
            got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"x must be [..., {hidden}], not {got}")
        if x.is_meta and weight.is_meta:
            return
        if not x.device == weight.device == self.runtime.device:
            raise InputError(
                f"x is on {x.device} and the weights are on {weight.device}, but both must be on "
                f"the runtime's device, {self.runtime.device}"
            )
        casts = torch.is_autocast_enabled(x.device.type) and x.is_floating_point()
        if x.dtype != weight.dtype and not casts:
            raise InputError(
                f"x is {x.dtype}, but the weights are {weight.dtype}: cast one, or use autocast"
            )

    def _costs(self, x: Tensor, weights: experts.Weights, top_k: int) -> costs.Layer:
        (count, hidden, intermediate), runtime = weights.down.shape, self.runtime
        in_fp8, back = self.quantized is not None, hidden * x.itemsize
        out = packed_width(hidden) if runtime.config.packs_rows(in_fp8) else back
        ranks = runtime.transport.ranks
        return costs.Layer(hidden, intermediate, top_k, count, ranks, out, back, in_fp8)

    def run(
        self,
        module: nn.Module,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        weights: experts.Weights,
        shared: experts.Weights | None = None,
    ) -> Tensor:
        """Dispatch, experts and combine. `shared` is one more expert, for all but padding."""
        self.check_input(x, weights.down.shape[1], weights.down)
        if x.is_meta:
            return torch.empty_like(x)
        engine = self.runtime.engine
        engine.modules.add(module)  # a copy of a module comes here without `mark`
        if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        tokens, kernels = engine.tokens(x, topk_ids, topk_weights), engine.config.kernels

        def prepare(parameter: Tensor) -> Tensor:
            mine = local(parameter).to(x.dtype)
            # Transposed weights stay as they are: the PyTorch path takes them without a copy.
            return mine if mine.dim() == 3 and mine.mT.is_contiguous() else dense(mine)

        masters, fp8 = weights, self.quantized is not None
        weights, shared = weights.map(prepare), shared and shared.map(prepare)
        inputs = (*tokens.tensors(), *weights.tensors(), *(shared.tensors() if shared else ()))
        self.path = path = experts.choose(
            weights, topk_ids.shape[1], kernels, fp8=fp8, tile=engine.config.gemm_tile
        )
        with unseen_by_selective_checkpointing():
            cache = self.quantized
            quantized = cache.of(module, masters.map(local), path) if cache else None
            call = engine.plan(
                tokens,
                layer=self.number,
                experts=self.num_experts,
                choice=engine.choose(self._costs(x, weights, topk_ids.shape[1]), len(x)),
                grad=torch.is_grad_enabled()
                and any(t is not None and t.requires_grad for t in inputs),
                counts=path.forward.needs_counts,
                fp8_experts=fp8,
            )
            shared_path = experts.choose(shared, 1, kernels) if shared else None
            recipe = Recipe(call, path, shared_path, weights.gate, self.grad_scale, quantized)
            y = ExpertParallel.apply(recipe, *inputs)
            call.plan.confirm()
        return y


def _check_before_saving(module: nn.Module, *_: Any) -> None:
    getattr(module, _ATTRIBUTE).runtime.check()


def forget_quantized(module: nn.Module, *_: Any) -> None:
    """Its parameters may have changed."""
    if (sharded := Sharded.of(module)) and sharded.quantized is not None:
        sharded.quantized.forget()


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """The modules of `model` whose parameters are spread over the ranks."""
    return [module for module in model.modules() if Sharded.of(module)]


def expert_parameter_ids(model: nn.Module) -> set[int]:
    """The `id` of each of those modules' parameters."""
    return {id(p) for module in expert_modules(model) for p in module.parameters()}


def count_experts(module: nn.Module) -> int:
    """The first dimension that all of a module's parameters have."""
    sizes = {name: tuple(p.shape[:1]) for name, p in module.named_parameters()}
    if len(set(sizes.values())) != 1 or () in sizes.values():
        found = ", ".join(f"{n} {list(p.shape)}" for n, p in module.named_parameters()) or "none"
        raise ConfigError(
            f"every parameter of {type(module).__name__} must be [num_experts, ...]; it has {found}"
        )
    return next(iter(sizes.values()))[0]


def shard(module: nn.Module, runtime: "Runtime", expert_dtype: str = "bf16") -> Sharded:
    """Keep this rank's experts of each of the module's [E, ...] parameters, in place."""
    if Sharded.of(module) or any(isinstance(p, DTensor) for p in module.parameters()):
        raise ConfigError(f"{type(module).__name__} is sharded already")
    num_experts = count_experts(module)
    shapes = {name: list(p.shape) for name, p in module.named_parameters()}
    runtime.stage.require_same({**shapes, "expert_dtype": expert_dtype})
    count = runtime.engine.local_experts(num_experts)
    first = runtime.ep_rank * count
    for owner in module.modules():
        for name, whole in list(owner.named_parameters(recurse=False)):
            if runtime.mesh is None and count == num_experts:
                continue
            device = whole.device if whole.is_meta else runtime.device
            mine = whole.detach()[first : first + count].to(device, copy=True)
            setattr(owner, name, nn.Parameter(spread(mine, runtime), whole.requires_grad))
    return Sharded.mark(module, runtime, num_experts, expert_dtype)


def shard_own_experts(module: nn.Module, runtime: "Runtime") -> None:
    """See `Runtime.shard_experts`."""
    shard(module, runtime).users_own = True
    if not any(parameter.is_meta for parameter in module.parameters()):
        module.to(runtime.device)
    module.register_forward_pre_hook(_show_local_weights)
    module.register_forward_hook(_hide_local_weights, always_call=True)


def _show_local_weights(module: nn.Module, _: Any) -> None:
    """An instance attribute goes before a parameter of the same name."""
    scale = getattr(module, _ATTRIBUTE).grad_scale
    for owner in module.modules():
        for name, parameter in owner.named_parameters(recurse=False):
            vars(owner)[name] = mine = local(parameter)[...]
            if mine.requires_grad and scale != 1:
                mine.register_hook(lambda grad: None if grad is None else grad * scale)


def _hide_local_weights(module: nn.Module, *_: Any) -> None:
    for owner in module.modules():
        for name, _parameter in owner.named_parameters(recurse=False):
            vars(owner).pop(name, None)
