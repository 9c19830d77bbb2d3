"""Every private PyTorch name that overlap needs, each with the reason."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


@functools.cache
def _silence_carveout_warning() -> None:
    """It says that the switch is experimental, which is our concern and not the user's."""
    warnings.filterwarnings("ignore", message="Setting the SM carveout")


@contextmanager
def sm_carveout(sms: int) -> Iterator[None]:
    """Make PyTorch's persistent GEMMs leave `sms` SMs alone.

    They size their grid for the whole GPU, so inside a partition they run in two waves at half
    the speed. The switch is global to the process, hence the restore.
    """
    if not sms:
        yield
        return
    _silence_carveout_warning()
    before = torch._C._get_sm_carveout_experimental()
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Stop DDP from broadcasting and averaging these parameters. It has no public way."""
    hidden = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)


def in_backward_pass() -> bool:
    """Whether autograd is running, as it is while activation checkpointing recomputes."""
    return torch._C._current_graph_task_id() != -1


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """A parameter's name without what those wrappers, and activation checkpointing's, add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def ensure_grad_hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Make sure that `hook` runs after the parameter's gradient is accumulated.

    `Module.to` swaps a DTensor's insides, which leaves its hooks listed but never called.
    """
    if hook not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(hook)
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
