"""PEFT's LoRA on converted experts: each rank holds its own experts' adapters.

PEFT keeps the adapters of E experts in two matrices, `lora_A` [E * r, in] and `lora_B`
[out, r * E]. A rank's part of the first is a run of rows. In the second the experts alternate, so
on several ranks it has the shape [out, r, E], with the same numbers in the same order.

Only `peft_hook` imports this file, once PEFT is in use.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap._torch_private import local_region, replace_parameter
from overlap.errors import ConfigError, InputError
from overlap.experts.lora import RANK_MULTIPLE, Adapter
from overlap.integrations.hf.families import family_of
from overlap.integrations.whole_state import take_own_weights
from overlap.patching import changed
from overlap.runtime.sharding import Sharded, local, spread, whole


def take_over(wrapper: Any, experts: nn.Module) -> None:
    """Make a wrapper that PEFT is building ours, if its experts have been converted."""
    converted = isinstance(experts, ParamWrapper) or "forward" in vars(experts)
    if converted and not Sharded.of(wrapper):
        wrapper.__class__ = ParamWrapper
        Sharded.on(experts).attach(wrapper)
        wrapper.register_load_state_dict_pre_hook(take_own_weights)


@contextmanager
def whole_new_adapters(model: nn.Module) -> Iterator[None]:
    """Adapters that are added in this context are spread only when it ends."""
    try:
        with changed([(ParamWrapper, "keep_own_parts", lambda _: None)]):
            yield
    finally:
        for module in model.modules():
            if isinstance(module, ParamWrapper):
                module.keep_own_parts()


def _is_transposed(experts: nn.Module) -> bool:
    family = family_of(experts)
    return family is not None and family.transposed


class ParamWrapper(lora.ParamWrapper):
    """Hands the experts the adapters' factors, where PEFT's adds their product to the weights.

    PEFT knows its wrappers by this class name.
    """

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """Have PEFT draw a new adapter, and keep this rank's part of it."""
        if self.get_param().dim() != 3:
            raise ConfigError(
                f"LoRA adapts the experts' matrices, not {self.parameter_name}: take it out of "
                "target_parameters"
            )
        if Sharded.on(self).engine.transport.last_hop.spares is not None:
            raise ConfigError(
                "spare_experts cannot copy experts that have LoRA adapters: set it to 0, or adapt "
                "the dense layers only"
            )
        super().update_layer(adapter_name, *args, **kwargs)
        self.keep_own_parts()

    def keep_own_parts(self) -> None:
        """Of the adapters that are still whole."""
        engine = Sharded.on(self).engine
        for a, b in zip(self.lora_A.values(), self.lora_B.values(), strict=True):
            if engine.mesh is None or isinstance(a.weight, DTensor):
                continue
            by_expert = b.weight.unflatten(1, (-1, self.num_experts))
            for holder, drawn, dimension in ((a, a.weight, 0), (b, by_expert, 2)):
                mine = drawn.detach().chunk(engine.ep_size, dimension)[engine.ep_rank]
                mine = mine.clone(memory_format=torch.contiguous_format)
                replace_parameter(holder, "weight", spread(mine, engine, dimension))

    def _factors(self, name: str, take: Any = local) -> Adapter:
        """Of the experts whose parts `take` gives."""
        a, b, rank = take(self.lora_A[name].weight), take(self.lora_B[name].weight), self.r[name]
        by_expert = b.view(len(b), rank, -1).permute(2, 0, 1)
        a, b = a.view(-1, rank, a.shape[1]), by_expert * self.scaling[name]
        # PEFT takes matrices for [E, out, in] unless their module says otherwise.
        base = self.get_base_layer()
        misread = _is_transposed(base) and not getattr(base, "is_transposed", False)
        return Adapter(b.mT, a.mT) if misread else Adapter(a, b)

    def _active(self) -> Adapter | None:
        """All active adapters, side by side as one."""
        if self.disable_adapters and self.merged:
            if Sharded.on(self).engine.joining is not None:  # unmerging needs every rank
                raise InputError("inside overlap.join merged adapters cannot be disabled: unmerge")
            self.unmerge()
        names = [name for name in self.active_adapters if name in self.lora_A]
        if self.disable_adapters or self.merged or not names:
            return None
        a, b = zip(*map(self._factors, names), strict=True)
        padding = -sum(self.r[name] for name in names) % RANK_MULTIPLE
        both = torch.cat(a, 1), torch.cat(b, 2)
        if padding:
            both = F.pad(both[0], (0, 0, 0, padding)), F.pad(both[1], (0, padding))
        return Adapter(*(factor.contiguous() for factor in both))

    @torch.compiler.disable
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Call the experts, or the wrapper of their other matrices."""
        self._check_forward_args(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        if adapter := self._active():
            kwargs["adapters"] = {**kwargs.get("adapters", {}), self.parameter_name: adapter}
        return self.base_layer(x, *args, **kwargs)

    def get_delta_weight(self, adapter_name: str, *_: Any, **__: Any) -> Tensor:
        """What `merge` adds to the weights, spread as they are. Every rank calls it."""
        weights, (a, b) = self.get_param(), self._factors(adapter_name, whole)
        left, right = (a.mT, b.mT) if _is_transposed(self.get_base_layer()) else (b, a)
        experts, rows, columns = (
            slice(at, at + size) for at, size in zip(*local_region(weights), strict=True)
        )
        mine = (left[experts, rows] @ right[experts, :, columns]).to(weights.dtype)
        if not isinstance(weights, DTensor):
            return mine
        return DTensor.from_local(mine, weights.device_mesh, weights.placements, run_check=False)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """PEFT's safe merge assigns to `.data`, which leaves a DTensor's values as they were."""
        weights = self.get_param()
        if safe_merge and isinstance(weights, DTensor):
            for name in self.active_adapters if adapter_names is None else adapter_names:
                if name in self.lora_A and name not in self.merged_adapters:
                    finite = (weights.data + self.get_delta_weight(name)).isfinite()
                    if not whole(finite.all()):
                        raise ValueError(f"NaNs detected in the weights merged with {name}")
            safe_merge = False
        super().merge(safe_merge, adapter_names)
