"""The object that owns the groups, the partition and the buffers."""

import atexit
import os
import weakref
from typing import Any, NoReturn, Self

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from overlap import config_file
from overlap.a2a import Transport, slowest
from overlap.config import RuntimeConfig
from overlap.cuda import capturing, driver, packages
from overlap.distributed import rendezvous, world
from overlap.errors import ConfigError, InputError, OverlapError
from overlap.experts import Activation
from overlap.runtime import callers_weights, exchange, guard, own_experts, sharding
from overlap.runtime.connection import Connection
from overlap.runtime.engine import Engine
from overlap.runtime.exchange import Dispatched
from overlap.schedulers import Interleaver


class Runtime:
    """Splits the GPU, connects the ranks, and runs the exchanges of the layers that use it.

    It joins the process group that exists, else starts one from the launcher's environment, else
    is a single rank. Every rank must create it, with the same settings.

    Args:
        mesh: A `DeviceMesh` of all ranks, with an axis named `ep`, and for a pipeline one named
            `pp`. Along any other axis, ranks hold copies of the experts.
        group: In place of a mesh, the process group of the ranks that share this one's copy.
        **settings: The keys of the YAML `runtime:` section, such as `comm_sms`.
            See docs/configuration.md.

    Attributes:
        device: Where this rank's layers and inputs live.
        rank, world_size: Of the real ranks. A mirrored rank is 0 of 1.
        ep_rank, ep_size: The same, among the ranks that share one copy of the experts.
        pp_rank, pp_size: The same, along a pipeline.
        mesh: The ranks, on the axes `dp` and `ep`, after `pp` in a pipeline; None for a single one.
        replicas: The ranks that hold the same experts as this one, if the mesh has such axes.
        partition: The SMs that were asked for and granted.
        counters: This rank's `bytes_sent` and `bytes_received` by link, and `seconds_waited`.
        engine: Internal, like any other member that docs/api.md does not list.
    """

    def __init__(
        self, *, mesh: DeviceMesh | None = None, group: ProcessGroup | None = None, **settings: Any
    ) -> None:
        config = RuntimeConfig.parse(settings)
        if group is not None and (mesh is not None or not isinstance(group, ProcessGroup)):
            raise ConfigError(
                "group must be a process group that this rank is in, and takes the place of mesh"
            )
        self.device = device = world.choose_device(config.device)
        if device.type == "cuda" and config.kernels != "torch":
            packages.check_extra()
        world.join(device, config.timeout)
        self._connection = found = Connection(config, device, mesh, group)
        self.mesh, self.replicas, self.partition = found.mesh, found.replicas, found.partition
        self.rank, self.world_size = found.everyone.rank, found.everyone.size
        self.pp_rank, self.pp_size = found.pp_rank, found.pp_size
        self.counters = found.transport.counters
        self.engine = engine = Engine(
            config, device, found.partition, found.transport,
            found.everyone, found.stage, found.topology, found.mesh,
        )  # fmt: skip
        self.ep_rank, self.ep_size = engine.ep_rank, engine.ep_size
        self._close = weakref.finalize(engine, _close, found, engine.interleaver, os.getpid())
        atexit.register(self._close)  # to run before the process group is destroyed
        if self.mesh is not None and self.pp_size > 1:
            engine.pipeline = self.mesh["pp"]
        self._callers_weights = callers_weights.CallersWeights(engine)
        guard.watch(engine)

    @property
    def config(self) -> RuntimeConfig:
        """The settings as they are now, with their defaults."""
        return self.engine.config

    @property
    def transport(self) -> Transport:
        """Its `name`, and the `reason` why it was chosen."""
        return self.engine.transport

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str], **settings: Any) -> Self:
        """Make a runtime from a file's `runtime:` section. Keywords take precedence."""
        return cls(**config_file.load(path).runtime.keywords(**settings))

    def configure(self, **settings: Any) -> None:
        """Change some settings between steps. Every rank calls it, with the same ones.

        It waits for the GPU. These can change: `comm_sms`, `partition`, `schedule`, `chunks`,
        `mover`, `bytes_in_flight`, `confine_dense`, `gemm`, `gemm_tile`, `link_gb_s`,
        `network_gb_s`, `dispatch_dtype`, `capacity_factor` and `expert_grads`. After a
        `ConfigError`, which all ranks raise, nothing has changed. A CUDA graph keeps the settings
        that it was captured with.
        """
        engine = self.engine
        if engine.closed:
            raise OverlapError("this runtime is closed")
        if engine.interleaver.in_pair or capturing(self.device):
            raise InputError("configure must be called between steps, and outside a CUDA graph")
        engine.check()

        def prepare() -> RuntimeConfig:
            config = engine.config.changed(settings)
            engine.transport.require_mover(config)
            with driver.context(self.device):
                self.partition.prepare(config.partition, config.comm_sms)
            return config

        config = engine.group.together(prepare, "change its settings")
        engine.group.require_same(config.model_dump())
        with engine.running():  # if a new communicator fails, so does the runtime
            engine.configure(config)

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        activation: str | Activation = "silu",
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Tensor:
        """Dispatch, experts and combine, overlapped, on weights of your own. Differentiable.

        The weights are plain tensors of this rank's experts. Rank r of the expert group holds the
        r-th run of them, and their gradients follow `expert_grads`.

        Args:
            x: [tokens, hidden].
            topk_ids: [tokens, top_k] integers that count all ranks' experts; -1 is no pick.
            topk_weights: [tokens, top_k].
            gate_up: [experts, 2 x intermediate, hidden], with the gate's rows first. For an
                activation with no gate it is [experts, intermediate, hidden].
            down: [experts, hidden, intermediate].
            activation: As for `MoE`.
        """
        weights = callers_weights.checked(
            activation, gate_up=gate_up, down=down, gate_up_bias=gate_up_bias, down_bias=down_bias
        )
        return self._callers_weights.run(x, topk_ids, topk_weights, weights)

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

    def shard_experts(self, module: nn.Module) -> nn.Module:
        """Spread a module of your own over the ranks, in place. All its parameters are [E, ...].

        They become `Shard(0)` DTensors that `replicate`, `fully_shard` and checkpoints handle. In
        its `forward` the module sees plain tensors with this rank's experts, and their gradients
        follow `expert_grads`. Call it on every rank, also on one that has got no rows.
        """
        sharding.shard(module, self.engine)
        if not any(parameter.is_meta for parameter in module.parameters()):
            module.to(self.device)
        own_experts.prepare(module)
        return module

    def check(self) -> None:
        """Wait for the lanes, and raise what has failed there."""
        self.engine.check()

    def slowest_rank(self) -> tuple[int, float]:
        """The rank that has held the others up most, and by how many seconds. All ranks call it."""
        return slowest(self.engine.group.gather(self.counters.seconds_waited, "compare waits"))

    def close(self) -> None:
        """Wait for the lanes and free the buffers. Safe to repeat, and to call alone."""
        self.engine.closed = True
        self._close()
        atexit.unregister(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception) and not self.engine.closed:
            self.engine.give_up(error)
        self.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model runs on the same runtime."""
        return self

    def __reduce__(self) -> NoReturn:
        self.engine.__reduce__()

    def __str__(self) -> str:
        transport = self.transport
        count = self.config.mirror or self.world_size
        ranks = f"{count} {'mirrored ' if self.config.mirror else ''}rank{'s' * (count > 1)}"
        if self.ep_size < self.world_size:
            ranks += f" in expert groups of {self.ep_size}"
        if self.pp_size > 1:
            ranks += f" and pipelines of {self.pp_size}"
        return (
            f"{ranks} on {self.device.type}; {self.partition}; "
            f"{transport.name} transport with {transport.ops.name} kernels ({transport.reason})"
            + (f"; {transport.link}" if transport.link else "")
        )


def reconnect(runtime: Runtime) -> None:
    """Give a failed runtime new groups and buffers. All ranks call it, and its layers work again.

    A graph that was captured before must not be replayed.
    """
    engine, connection = runtime.engine, runtime._connection
    engine.interleaver.close()
    try:
        connection.reopen()
        engine.attach(connection.transport, connection.everyone, connection.stage)
        engine.configure(engine.config)
    except BaseException:
        runtime.close()
        raise
    rendezvous.end_job_at_exit(0)  # every rank has got over it


def _close(connection: Connection, interleaver: Interleaver, process: int) -> None:
    if os.getpid() == process:  # a forked worker has the objects, but not what they stand for
        try:
            interleaver.close()
        finally:
            connection.close()
