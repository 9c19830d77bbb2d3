"""The object that owns the groups, the partition and the buffers."""

import os
import weakref
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from overlap import config_file, world
from overlap.a2a import Group, Transport, open_transport
from overlap.config import RuntimeConfig
from overlap.cuda import driver
from overlap.errors import ConfigError
from overlap.moe import Dispatched, exchange, guard
from overlap.moe.engine import Engine
from overlap.sm_partition import Partition


class Runtime:
    """Splits the GPU, connects the ranks, and runs the exchanges of the layers that use it.

    It joins the process group that exists, else starts one from the launcher's environment, else
    is a single rank. Every rank must create it, with the same settings.

    Args:
        **settings: The keys of the YAML `runtime:` section: `comm_sms`, `partition`, `transport`,
            `schedule`, `chunks`, `bytes_in_flight`, `mirror`, `kernels`, `expert_grads`, `timeout`
            and `device`. See docs/configuration.md.

    Attributes:
        config: The settings, with their defaults.
        device: Where this rank's layers and inputs live.
        rank, world_size: Of the real ranks. A mirrored rank is 0 of 1.
        mesh: The ranks, on an axis named `ep`; None for a single one.
        partition: The SMs that were asked for and granted.
        transport: Its `name`, and the `reason` why it was chosen.
    """

    def __init__(self, **settings: Any) -> None:
        self.config = config = RuntimeConfig.parse(settings)
        self.device = device = world.choose_device(config.device)
        if device.type == "cuda" and config.kernels != "torch":
            driver.check_extra()
        world.join(device)
        group = Group(config.timeout)
        self.rank, self.world_size = group.rank, group.size
        try:
            _require_agreement(group, {**config.model_dump(), "device": device.type})
            if config.mirror and group.size > 1:
                raise ConfigError(f"a mirror is one process, but this job has {group.size}")
            with driver.context(device):
                self.partition = Partition(device, config.partition, config.comm_sms)
                self.transport = open_transport(config, group, device, self.partition.comm_sms)
        except BaseException:
            group.close()
            raise
        self.mesh = None
        if group.size > 1:
            assert dist.group.WORLD is not None
            self.mesh = DeviceMesh.from_group(dist.group.WORLD, device.type, mesh_dim_names=("ep",))
        self.group = group
        self.engine = Engine(config, device, self.partition, self.transport)
        guard.watch(self.engine)
        self._close = weakref.finalize(self.engine, _close, self.partition, self.transport, group)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Make a runtime from a file's `runtime:` section. Keywords take precedence."""
        return cls(**{**config_file.load(path).runtime.model_dump(), **settings})

    def dispatch(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, num_experts: int
    ) -> Dispatched:
        """Send each token to the ranks that hold its experts, once to each. Differentiable.

        Rank r holds the r-th of equal runs of the `num_experts` experts.

        Args:
            x: [tokens, hidden].
            topk_ids: [tokens, top_k] integers; -1 is no pick.
            topk_weights: [tokens, top_k].
        """
        return exchange.dispatch(self.engine, x, topk_ids, topk_weights, num_experts)

    def combine(self, rows: Tensor, dispatched: Dispatched) -> Tensor:
        """The plain sum, at each token's home, of the rows made from it. Differentiable.

        `rows` has a row for each of `dispatched.x`, of any width. Apply the weights beforehand.
        """
        return exchange.combine(self.engine, rows, dispatched)

    def check(self) -> None:
        """Wait for the lanes, and raise what has failed there."""
        self.engine.check()

    def close(self) -> None:
        """Wait for the lanes and free the buffers. Safe to repeat, and to call alone."""
        self.engine.closed = True
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same runtime."""
        return self

    def __str__(self) -> str:
        transport = self.transport
        ranks = f"{transport.ranks} {'mirrored ' if self.config.mirror else ''}rank"
        return (
            f"{ranks}{'s' * (transport.ranks > 1)} on {self.device.type}; {self.partition}; "
            f"{transport.name} transport with {transport.ops.name} kernels ({transport.reason})"
        )


def _require_agreement(group: Group, settings: dict[str, Any]) -> None:
    first, *others = group.gather(settings, "compare settings")
    for rank, other in enumerate(others, 1):
        for key, value in first.items():
            if other.get(key) != value:
                raise ConfigError(
                    f"the ranks disagree on {key}: {value!r} on rank 0, "
                    f"{other.get(key)!r} on rank {rank}"
                )


def _close(partition: Partition, transport: Transport, group: Group) -> None:
    try:
        with driver.context(transport.device):
            transport.settle()
            partition.synchronize()
            transport.close()
    finally:
        group.close()
