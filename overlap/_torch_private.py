"""Every private PyTorch name that overlap needs, each with the reason."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def sm_carveout(sms: int) -> Iterator[None]:
    """Make PyTorch's persistent GEMMs leave `sms` SMs alone.

    They size their grid for the whole GPU, so inside a partition they run in two waves at half
    the speed. The switch is global to the process, hence the restore.
    """
    before = torch._C._get_sm_carveout_experimental()
    torch._C._set_sm_carveout_experimental(sms or before)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Stop DDP from broadcasting and averaging these parameters. It has no public way."""
    hidden = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)
