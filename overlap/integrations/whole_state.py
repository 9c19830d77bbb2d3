"""State dicts of whole tensors, which other libraries save and load."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from overlap._torch_private import map_tensors
from overlap.integrations.checkpoint.team import gathered
from overlap.integrations.wrapped import reshard, unwrap
from overlap.runtime.sharding import part_like, whole


def on_rank_zero(state: Any, model: nn.Module) -> Any:
    """The state of `model`, whole and in host memory; None on the other ranks, which call it."""
    with gathered("a save", "gather the model's state", model) as team:

        def fetch(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, DTensor):
                return tensor
            everything = whole(tensor.detach())
            return tensor if team.rank else everything.cpu()

        state = map_tensors(fetch, state)
        return None if team.rank else state


def own_part(given: Any, parameter: Tensor) -> Any:
    """If `given` is a whole tensor with a value for each of the parameter's, this rank's part."""
    if not isinstance(parameter, DTensor) or type(given) not in (Tensor, nn.Parameter):
        return given
    flat = given.dim() == 2 and given.shape == (len(parameter), parameter.shape[1:].numel())
    if given.shape == parameter.shape or flat:  # PEFT stores the experts' lora_B flat
        return part_like(parameter, given.detach().reshape(parameter.shape))
    return given


def take_own_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `Module.load_state_dict`. A weight of another size is left for PyTorch to name."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if prefix + name in state:
            state[prefix + name] = own_part(state[prefix + name], parameter)


def load_whole(model: nn.Module, state: dict[str, Any], strict: bool = True) -> Any:
    """`load_state_dict` from whole tensors, which may have been saved with DDP's wrapper."""
    inner = unwrap(model)
    if not hasattr(inner, "module"):
        state = {name.removeprefix("module."): value for name, value in state.items()}
    reshard(inner)
    with taking_own_parts(inner):
        return inner.load_state_dict(state, strict)


def _take_own_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    numbers = (number for group in state_dict["param_groups"] for number in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    states = state_dict["state"] = dict(state_dict["state"])
    for number, parameter in zip(numbers, parameters, strict=False):
        if isinstance(states.get(number), dict):
            states[number] = {key: own_part(v, parameter) for key, v in states[number].items()}


@contextmanager
def taking_own_parts(*objects: object) -> Iterator[None]:
    """Let the models and optimizers among these load state dicts of whole tensors."""
    with ExitStack() as hooks:
        for one in objects:
            if isinstance(one, nn.Module):
                hooks.enter_context(one.register_load_state_dict_pre_hook(take_own_weights))
            elif isinstance(one, Optimizer):
                hooks.enter_context(one.register_load_state_dict_pre_hook(_take_own_state))
        yield
