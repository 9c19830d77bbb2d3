"""`join`: ranks that have run out of batches go on serving their experts to the others.

Before each call of a layer's experts, the ranks that make it tell all ranks which call it is. A
rank that has left the `with` block makes the same call with no tokens, until nobody announces one.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from overlap._torch_private import Fsdp, without_buffer_broadcasts
from overlap.errors import ConfigError, InputError, require_types
from overlap.integrations.wrapped import ADAPTER_SWITCHES, gather_outside_inference_mode, reshard
from overlap.patching import changed
from overlap.runtime.engine import Engine
from overlap.runtime.sharding import Sharded, expert_modules, name_layers

#: Below every digest, and below its negative.
_NONE = -(2**62)


class _Call(NamedTuple):
    """All that a rank needs to make a call of some experts."""

    #: Counts the expert modules of the models.
    module: int
    hidden: int
    top_k: int
    dtype: torch.dtype
    autocast: torch.dtype | None
    switches: tuple[Any, ...]


def _switches(module: nn.Module) -> list[tuple[nn.Module, str]]:
    return [
        (one, name) for one in module.modules() for name in ADAPTER_SWITCHES if name in vars(one)
    ]


class _Join:
    def __init__(self, engine: Engine, modules: Sequence[nn.Module]) -> None:
        self._engine, self._modules = engine, modules
        self._numbers = {id(Sharded.on(module)): number for number, module in enumerate(modules)}
        #: The calls so far, by their digests. One that is known costs a single reduction.
        self._known: dict[int, _Call] = {}

    def _agree(self, mine: _Call | None) -> _Call | None:
        """The call that some rank is about to make."""
        stage, purpose = self._engine.stage, "the next call inside overlap.join"
        digest = xxhash.xxh32_intdigest(repr(mine).encode())
        most, least = stage.greatest([digest, -digest] if mine else [_NONE] * 2, purpose)
        if most == _NONE:
            return None
        if most != -least or most not in self._known:
            calls = zip(stage.members, stage.gather(mine, purpose), strict=True)
            (first, call), *others = ((rank, call) for rank, call in calls if call)
            for rank, other in others:
                if other != call:
                    stage.health.fail(
                        f"the ranks are out of step inside overlap.join: rank {first} is at "
                        f"{call}, but rank {rank} is at {other}. Ranks that still have batches "
                        "must call the same model in the same way"
                    )
                    stage.health.raise_if_failed()
            self._known[most] = call
        return self._known[most]

    def announce(self, module: nn.Module, x: Tensor, picks: Tensor) -> None:
        """The call itself says so. A hook would be skipped by a graph that was compiled before."""
        if (number := self._numbers.get(id(Sharded.on(module)))) is None:
            raise InputError("overlap.join was not given these experts: pass it all the models")
        if torch.is_grad_enabled():
            raise InputError(
                "overlap.join is for evaluation and generation: call the model under "
                "torch.no_grad(). To train, give every rank the same number of batches"
            )
        kind, module = self._engine.device_type, self._modules[number]
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        switches = tuple(getattr(owner, name) for owner, name in _switches(module))
        self._agree(_Call(number, x.shape[-1], picks.shape[-1], x.dtype, autocast, switches))

    @torch.no_grad()
    def serve(self) -> None:
        """Until every rank has left the block."""
        device = self._engine.device
        while call := self._agree(None):
            module = self._modules[call.module]
            switches = zip(_switches(module), call.switches, strict=True)
            x = torch.empty(0, call.hidden, dtype=call.dtype, device=device)
            ids = torch.empty(0, call.top_k, dtype=torch.int64, device=device)
            with (
                changed((owner, name, value) for (owner, name), value in switches),
                torch.autocast(device.type, call.autocast, enabled=call.autocast is not None),
            ):
                module(x, ids, ids.float())


def _engine_of(modules: Sequence[nn.Module]) -> Engine:
    marks = [Sharded.on(module) for module in modules]
    if len({mark.engine for mark in marks}) != 1:
        raise ConfigError("overlap.join takes models whose experts are on one runtime")
    if any(mark.users_own for mark in marks):
        raise ConfigError(
            "overlap.join cannot serve experts of your own: call runtime.dispatch and combine "
            "with no tokens on the ranks that have none"
        )
    if marks[0].engine.joining is not None:
        raise InputError("overlap.join cannot be nested: pass all the models to one")
    return marks[0].engine


@contextmanager
def join(*models: nn.Module) -> Iterator[None]:
    """A context in which each rank may evaluate or generate any number of batches, or none.

    Every rank enters it, with all the models that it calls there. A rank that reaches the end
    serves its experts until all have. Under FSDP2 the weights stay gathered meanwhile.
    """
    for model in models:
        require_types(model=(model, nn.Module))
    modules = expert_modules(nn.ModuleList(models))
    engine = _engine_of(modules)
    if engine.stage.size == 1:
        yield
        return
    engine.stage.require_in_step(f"overlap.join of {name_layers(modules)}")
    state = _Join(engine, modules)
    with ExitStack() as outer:
        for model in models:
            _without_collectives(model, outer)
        try:
            with changed([(engine, "joining", state.announce)]):
                yield
            state.serve()
        except BaseException as error:
            engine.give_up(error, " inside overlap.join")
            raise


def _without_collectives(model: nn.Module, undo: ExitStack) -> None:
    """Do now what DDP and FSDP2 would do in a forward pass, since not all ranks will make one."""
    undo.enter_context(without_buffer_broadcasts(model))
    undo.callback(reshard, model)
    fsdp = Fsdp(model)
    undo.enter_context(fsdp.keeping_weights())
    undo.enter_context(fsdp.forgetting_forwards())
    for module in model.modules():
        if isinstance(module, FSDPModule):
            gather_outside_inference_mode(module)
