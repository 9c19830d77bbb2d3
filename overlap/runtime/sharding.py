"""Expert weights that are spread over the ranks, and the modules that hold them."""

import copy
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

from overlap import experts
from overlap._torch_foreach import split_lists_by_mesh
from overlap._torch_private import local_region
from overlap.errors import CheckpointError, ConfigError, InputError
from overlap.runtime.engine import Engine
from overlap.runtime.inputs import InputWatch
from overlap.runtime.quantized import QuantizedWeights
from overlap.runtime.tensor_parallel import SameTokens

_ATTRIBUTE = "_overlap"
#: Together they keep a copy's number within 31 bits.
_COPY_STRIDE, _MOST_COPIES = 10**6, 2000


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def require_one_dtype(weight: Tensor, mine: Tensor) -> None:
    """Assigning to a DTensor's `.data` changes the dtype that it reports, and not its values."""
    if mine.dtype is not weight.dtype:
        raise InputError(
            f"a weight that is spread over the ranks says {weight.dtype}, but holds {mine.dtype}. "
            "`.data = ...`, as in PEFT's prepare_model_for_kbit_training, does not reach such "
            "weights: leave that out, and load with dtype= or call model.to(dtype)"
        )


def spread(mine: Tensor, engine: Engine, dimension: int = 0) -> Tensor:
    """This rank's experts as a part of the global tensor, in which that dimension counts them."""
    if engine.mesh is None:
        return mine
    return DTensor.from_local(mine, engine.mesh["ep"], [Shard(dimension)], run_check=False)


def whole(tensor: Tensor) -> Tensor:
    """All ranks' parts of a tensor. They all call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sum_partial_gradient(parameter: Tensor) -> None:
    """Under sequence parallelism a norm's gradient comes as a term from each rank."""
    grad = parameter.grad
    if isinstance(grad, DTensor) and any(placement.is_partial() for placement in grad.placements):
        assert isinstance(parameter, DTensor)
        parameter.grad = grad.redistribute(placements=parameter.placements)


def part_like(like: Tensor, everything: Tensor) -> Tensor:
    """A copy of this rank's part of `everything`, spread as `like` is. It needs no other rank."""
    if not isinstance(like, DTensor):
        return everything
    offsets, sizes = local_region(like)
    mine = everything[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]
    mine = mine.to(like.device_mesh.device_type, memory_format=torch.contiguous_format, copy=True)
    layout: dict[str, Any] = {"shape": like.shape, "stride": like.stride()}
    return DTensor.from_local(mine, like.device_mesh, like.placements, run_check=False, **layout)


@dataclass
class Sharded:
    """Marks a module all of whose parameters are experts."""

    engine: Engine
    num_experts: int
    #: The layer's number in the call headers.
    number: int
    #: How the last call ran the experts, and why.
    path: experts.Path | None = None
    #: The module has its own forward pass, and does not go through `run_experts`.
    users_own: bool = False
    #: None unless the experts run in FP8.
    quantized: QuantizedWeights | None = None
    #: That of a converted module.
    activation: experts.AnyActivation = experts.SWIGLU
    inputs: InputWatch = field(default_factory=InputWatch)
    #: Set by a wrapper, under tensor parallelism.
    same_tokens: SameTokens | None = None
    #: How many copies this layer has. They all share the list.
    _copies: list[int] = field(default_factory=lambda: [0])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sharded":
        """A copy is another layer. Copy 2 of layer 7 has the number 2000007.

        It does not take the engine's next number, so a rank may make a copy that others do not.
        """
        self._copies[0] = self._copies[0] % _MOST_COPIES + 1
        memo[id(self)] = other = copy.copy(self)
        memo[id(self._copies)] = self._copies
        vars(other).update(copy.deepcopy(vars(self), memo))
        other.number = self._copies[0] * _COPY_STRIDE + self.number % _COPY_STRIDE
        return other

    @staticmethod
    def mark(
        module: nn.Module, engine: Engine, num_experts: int, expert_dtype: str = "bf16"
    ) -> "Sharded":
        """Attach a new mark to `module`."""
        sharded = Sharded(engine, num_experts, engine.number_layer())
        if expert_dtype == "fp8":
            sharded.quantized = QuantizedWeights()
            module.register_load_state_dict_post_hook(forget_quantized)
        sharded.attach(module)
        if engine.group.size > 1:
            _refuse_plain_ddp()
            split_lists_by_mesh()
        return sharded

    def attach(self, module: nn.Module) -> None:
        """Mark `module`. A wrapper with parameters for each expert shares its module's mark."""
        setattr(module, _ATTRIBUTE, self)
        module.register_state_dict_pre_hook(_check_before_saving)
        module.register_load_state_dict_pre_hook(_refuse_other_ranks_experts)
        self.engine.modules.add(module)

    @staticmethod
    def of(module: nn.Module) -> "Sharded | None":
        """The mark of `module` itself."""
        return vars(module).get(_ATTRIBUTE)

    @staticmethod
    def on(module: nn.Module) -> "Sharded":
        """The mark of a module that is known to have one."""
        return vars(module)[_ATTRIBUTE]

    def grad_scale(self, sharing: Collection[int] = ()) -> float:
        """An expert sees the losses of all its group's ranks. DDP's convention is their mean.

        The `sharing` ranks have one loss between them, and each brings a share of its tokens.
        """
        engine, shares = self.engine, len(sharing) or 1
        if engine.config.expert_grads == "mean":
            return shares / engine.ep_size
        return shares / (len(set(sharing) & set(engine.transport.health.peers)) or 1)


@functools.cache
def _refuse_plain_ddp() -> None:
    """Catch DDP as it takes spread experts in, however deeply they are wrapped."""

    def check(parent: nn.Module, _: str, child: nn.Module | None) -> None:
        plain = isinstance(parent, DistributedDataParallel) and not hasattr(
            parent, "spares_experts"
        )
        if plain and child is not None and expert_modules(child):
            raise ConfigError(
                "plain DDP cannot train or save experts that are spread over the ranks. Wrap the "
                "model with overlap.replicate or overlap.fully_shard; for transformers' Trainer, "
                "use overlap.adapt_trainer"
            )

    nn.modules.module.register_module_module_registration_hook(check)


def _check_before_saving(module: nn.Module, *_: Any) -> None:
    Sharded.on(module).engine.check()
    for parameter in module.parameters():
        require_one_dtype(parameter, local(parameter))


def _part(tensor: Tensor) -> list[tuple[int, int]]:
    """For each axis of ranks that divides the tensor: which part this is, and of how many."""
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    return [(at, size) for placed, at, size in axes if size > 1 and not placed.is_replicate()]


def _refuse_other_ranks_experts(
    module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A pickled DTensor has the whole shape, but only the part of the rank that pickled it."""
    for name, parameter in module.named_parameters():
        given = state.get(prefix + name)
        if isinstance(given, DTensor) and _part(given) != _part(parameter):
            raise CheckpointError(
                f"{prefix}{name} in this state dict holds another rank's experts: torch.save "
                "writes only the part that the saving rank has. Call overlap.save_checkpoint and "
                "overlap.load_checkpoint on every rank instead"
            )


def forget_quantized(module: nn.Module, *_: Any) -> None:
    """Its parameters may have changed."""
    if (sharded := Sharded.of(module)) and sharded.quantized is not None:
        sharded.quantized.forget()


def expert_modules(model: nn.Module) -> list[nn.Module]:
    """The modules of `model` whose parameters are spread over the ranks, one for each layer."""
    outermost: dict[int, nn.Module] = {}
    for module in model.modules():
        if mark := Sharded.of(module):
            outermost.setdefault(id(mark), module)
    return list(outermost.values())


def engine_of(model: nn.Module) -> Engine | None:
    """That of the model's first layer of spread experts."""
    return next((mark.engine for mark in map(Sharded.of, model.modules()) if mark), None)


def name_layers(modules: Iterable[nn.Module]) -> str:
    """Marked modules by their numbers, for ranks to compare."""
    numbers = sorted({Sharded.on(module).number for module in modules})
    return f"layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers)) or 'none'}"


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


def shard(module: nn.Module, engine: Engine, expert_dtype: str = "bf16") -> Sharded:
    """Keep this rank's experts of each of the module's [E, ...] parameters, in place."""
    if Sharded.of(module) or any(isinstance(p, DTensor) for p in module.parameters()):
        raise ConfigError(f"{type(module).__name__} is sharded already")
    num_experts = count_experts(module)
    shapes = {name: list(p.shape) for name, p in module.named_parameters()}
    engine.stage.require_same({**shapes, "expert_dtype": expert_dtype})
    count = engine.local_experts(num_experts)
    first = engine.ep_rank * count
    for owner in module.modules():
        for name, whole in list(owner.named_parameters(recurse=False)):
            if engine.mesh is None and count == num_experts:
                continue
            device = whole.device if whole.is_meta else engine.device
            mine = whole.detach()[first : first + count].to(device, copy=True)
            setattr(owner, name, nn.Parameter(spread(mine, engine), whole.requires_grad))
    return Sharded.mark(module, engine, num_experts, expert_dtype)
