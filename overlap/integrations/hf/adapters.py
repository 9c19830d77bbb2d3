"""The state of PEFT's adapters on a converted model."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap._torch_private import uncompiled_name
from overlap.integrations.wrapped import named_state
from overlap.runtime.sharding import expert_parameter_ids, whole

_PROMPTS = "prompt_encoder"


def spread_adapters(model: nn.Module) -> set[str]:
    """The names of the `lora_B` of spread experts, which have a shape of ours: see `lora`."""
    ours = expert_parameter_ids(model)
    return {
        uncompiled_name(name)
        for name, p in model.named_parameters()
        if id(p) in ours and ".lora_B." in name and isinstance(p, DTensor)
    }


def as_peft_stores(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict of the model, with those whole and in PEFT's shape."""
    ours = spread_adapters(model)
    return {name: whole(v).flatten(1) if name in ours else v for name, v in state.items()}


def adapter_state(model: Any, given: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
    """What PEFT may save of its model, whole and in host memory. Every rank calls it."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    kept = {id(p) for layer in embeddings if layer is not None for p in layer.parameters()}

    def is_frozen_matrix(name: str, value: Tensor) -> bool:
        adapts = any(f".{adapter}." in f"{name}." for adapter in model.peft_config)
        frozen = isinstance(value, nn.Parameter) and not value.requires_grad
        return frozen and value.dim() > 1 and not adapts and id(value) not in kept

    state = {
        name: whole(value.detach()).cpu()
        for name, value in named_state(model, given).items()
        if not is_frozen_matrix(name, value)
    }
    return as_peft_stores(model, state)


def prompt_modules(model: nn.Module) -> list[nn.Module]:
    """The encoder of a PEFT model's learned prompts, if it has one, and then all inside it."""
    encoder = dict(model.named_children()).get(_PROMPTS)
    return [] if encoder is None else list(encoder.modules())


@contextmanager
def whole_prompts(model: nn.Module, state: dict[str, Tensor]) -> Iterator[None]:
    """PEFT saves learned prompts by calling their encoder, and so gets one made from `state`."""
    if modules := prompt_modules(model):
        encoder = vars(model)[_PROMPTS] = copy.deepcopy(modules[0])
        names = encoder.state_dict()
        encoder.load_state_dict({name: state[f"{_PROMPTS}.{name}"] for name in names}, assign=True)
    try:
        yield
    finally:
        vars(model).pop(_PROMPTS, None)
