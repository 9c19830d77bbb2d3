"""PEFT's adapters on a converted model."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from overlap._torch_private import uncompiled_name
from overlap.runtime.sharding import expert_parameter_ids


def adapter_state(model: Any) -> dict[str, Tensor]:
    """What PEFT may save of its model, whole and in host memory. Every rank calls it."""
    ours, state = expert_parameter_ids(model), {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) not in ours or "modules_to_save" in name:
            whole = value.detach()
            whole = whole.full_tensor() if isinstance(whole, DTensor) else whole
            state[uncompiled_name(name)] = whole.cpu()
    return state
