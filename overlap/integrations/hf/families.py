"""How a transformers model holds its experts, and calls them.

Most models use transformers' experts registry. That gives them one call,
`experts(hidden, top_k_index, top_k_weights)`, and attributes that describe their weights. The
others promise nothing, so each is known by the name of its class.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from overlap import experts
from overlap.errors import ConfigError

_REGISTRY_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate")


class Family(NamedTuple):
    """One kind of module of experts."""

    gated: bool = True
    biased: bool = False
    #: Whether its matrices are [E, in, out].
    transposed: bool = False
    #: For experts that get every token: a forward pass of their parent that hands them the picks.
    parent_forward: Callable[..., Any] | None = None
    weights_input: bool = False

    @property
    def names(self) -> list[str]:
        """The module's parameters, in the order of `Weights.tensors`."""
        matrices = ["gate_up_proj" if self.gated else "up_proj", "down_proj"]
        return matrices + [f"{name}_bias" for name in matrices] if self.biased else matrices

    def activation(self, module: Any) -> experts.AnyActivation:
        """What the module computes between its projections."""

        def usual(preactivation: Tensor) -> Tensor:
            gate, up = preactivation.chunk(2, dim=-1)
            return module.act_fn(gate) * up

        code = getattr(module, "_apply_gate", usual) if self.gated else module.act_fn
        width = module.down_proj.shape[1 if self.transposed else 2]
        found = experts.recognise(code, width, self.gated)
        if not self.weights_input:
            return found
        if not isinstance(found, experts.Activation):
            raise ConfigError(f"{type(module).__name__} cannot be converted with {module.act_fn}")
        return found._replace(weights_input=True)


def _llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Stock, every expert gets every token, times a score that is 0 unless it was picked."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(x) + block.experts(x, ids, scores.gather(1, ids)), logits


_OUTSIDE_THE_REGISTRY = {
    "Llama4TextExperts": Family(
        transposed=True, parent_forward=_llama4_forward, weights_input=True
    ),
    "Step3p7Experts": Family(),
}


def family_of(module: Any) -> Family | None:
    """None if the module holds no experts that we know."""
    if all(hasattr(module, name) for name in _REGISTRY_ATTRIBUTES):
        return Family(module.has_gate, module.has_bias, module.is_transposed)
    kind = type(module)
    stock = kind.__module__.startswith("transformers.models.")
    return _OUTSIDE_THE_REGISTRY.get(kind.__name__) if stock else None


def experts_in(model: nn.Module) -> dict[Any, Family]:
    """The modules that hold the model's experts."""
    found = {module: family for module in model.modules() if (family := family_of(module))}
    if not found:
        raise ConfigError(
            f"{type(model).__name__} has nothing to convert: none of its modules uses "
            f"transformers' experts registry, or is one of {', '.join(_OUTSIDE_THE_REGISTRY)}"
        )
    return found
