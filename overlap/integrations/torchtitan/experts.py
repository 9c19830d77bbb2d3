"""The module that takes the place of `RoutedExperts`, and the transform that puts it there.

This file imports torchtitan, so it is loaded only by `adapt_torchtitan`.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.transform.base import ModelConfigTransform
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common.activation import SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher

from overlap.errors import ConfigError
from overlap.runtime import Runtime
from overlap.runtime.by_group import runtime_for

#: The parts of a `RoutedExperts.Config`, each with the only type that ours can stand in for.
_STOCK = {
    "w13": GroupedLinear.Config,
    "w2": GroupedLinear.Config,
    "activation_fn": SwiGLU.Config,
    "token_dispatcher": AllToAllTokenDispatcher.Config,
    "output_postprocess": type(None),
}


class OverlappedExperts(RoutedExperts):
    """It has the stock module's parameters, so sharding and checkpoints stay torchtitan's."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        settings: dict[str, Any] = field(default_factory=dict)

    runtime: Runtime

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._settings = config.settings

    def _init_self_buffers(self, *, buffer_device: torch.device | None = None) -> None:
        """All ranks come here together, once the meshes are there."""
        with spmd.no_typecheck():
            mesh = spmd_sparse_mesh()
            group = None if mesh is None else mesh.get_group("ep")
            self.runtime = runtime_for(group, self._settings)

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """torchtitan finds the arguments' layouts by these names. It computes padding too."""
        region = remat.region(
            self._run,
            self.remat_region_name("overlap"),
            recompute=self.remat_should_recompute("overlap"),
        )
        y = region(x_TD, topk_expert_ids_TK, topk_scores_TK, self.w13.weight, self.w2.weight)
        remat.recompute_needs_tensor(y)
        return y

    def _run(self, x: Tensor, ids: Tensor, scores: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
        """The stock experts run in bf16, whatever the model's dtype."""
        gate_up, down = w13.flatten(1, 2).bfloat16(), w2.bfloat16()
        return self.runtime.experts(x.bfloat16(), ids, scores, gate_up, down).to(x.dtype)


def _check(name: str, config: Any) -> None:
    if type(config) is OverlappedExperts.Config:
        raise ConfigError("this config is adapted already")
    parts = [(f"{name}.{part}", getattr(config, part), kind) for part, kind in _STOCK.items()]
    for where, given, kind in ((name, config, RoutedExperts.Config), *parts):
        if type(given) is not kind:
            needed = "None" if kind is type(None) else kind.__qualname__
            raise ConfigError(
                f"{where} is {type(given).__qualname__}, but adapt_torchtitan needs {needed}"
            )


class Transform(ModelConfigTransform):
    """Replaces every `RoutedExperts` of a model's config."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def transform(self, model: Any) -> Any:
        found = list(model.traverse(RoutedExperts.Config))
        if not found:
            raise ConfigError(f"{type(model).__qualname__} has no RoutedExperts to adapt")
        for name, stock, parent, attribute in found:
            _check(name, stock)
            values = {part.name: getattr(stock, part.name) for part in fields(stock)}
            setattr(parent, attribute, OverlappedExperts.Config(**values, settings=self._settings))
        return model
