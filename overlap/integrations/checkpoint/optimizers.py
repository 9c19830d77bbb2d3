"""Optimizers' state dicts, as entries that go by the parameters' names.

    state/NAME/KEY   a parameter's state; with an empty KEY, all of it as one value
    group/NAME       the settings of its group
    optimizer/I      what else the I-th optimizer's state dict holds, if anything

Going by names lets the groups differ between saving and loading, as they do between one rank and
several. A parameter that a second optimizer has too is `NAME#2` there.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overlap._torch_private import uncompiled_name
from overlap.errors import CheckpointError, InputError
from overlap.integrations.checkpoint.entries import Collected, Saved

_MEMBERS = ("params", "param_names")


def listed(optimizer: Optimizer | Sequence[Optimizer] | None) -> list[Optimizer]:
    """The `optimizer` argument of a save or a load."""
    given: Any = [] if optimizer is None else optimizer
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for one in optimizers:
        if not hasattr(one, "param_groups"):
            raise InputError(
                f"optimizer must be an Optimizer or a list of them, not {type(one).__name__}"
            )
    return optimizers


def _state_holder(optimizer: Any) -> Optimizer:
    """`ZeroRedundancyOptimizer` keeps this rank's share of the state in an inner optimizer."""
    return optimizer.optim if hasattr(optimizer, "consolidate_state_dict") else optimizer


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    # Objects that have no equality of their own are compared by their attributes.
    if type(one) is type(other) and type(one).__eq__ is object.__eq__ and one is not other:
        return _same(getattr(one, "__dict__", None), getattr(other, "__dict__", None))
    return bool(np.all(one == other) or (one != one and other != other))


class Optimizers:
    """This rank's optimizers."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer]) -> None:
        own = {id(parameter): uncompiled_name(name) for name, parameter in model.named_parameters()}
        seen: Counter[int] = Counter()
        #: Each optimizer, with the name of each of its parameters by `id`.
        self._optimizers: list[tuple[Optimizer, dict[int, str]]] = []
        for optimizer in optimizers:
            ids = dict.fromkeys(id(p) for group in optimizer.param_groups for p in group["params"])
            if not ids.keys() <= own.keys():
                raise CheckpointError(
                    "the optimizer has a parameter that the model has not: create it after "
                    "parallelize and fully_shard"
                )
            seen.update(ids.keys())
            names = {key: own[key] + f"#{seen[key]}" * (seen[key] > 1) for key in ids}
            self._optimizers.append((optimizer, names))
        self._names = {name for _, names in self._optimizers for name in names.values()}

    def collect(self, collected: Collected) -> None:
        """Add them to a save."""
        for number, (optimizer, names) in enumerate(self._optimizers):
            holder = _state_holder(optimizer)
            rest = dict(holder.state_dict())
            if not {"state", "param_groups"} <= rest.keys():
                raise CheckpointError(
                    f"the state dict of {type(optimizer).__name__} has no state and param_groups"
                )
            states, groups = dict(rest.pop("state")), rest.pop("param_groups")
            for packed, group in zip(groups, holder.param_groups, strict=True):
                for index, parameter in zip(packed["params"], group["params"], strict=True):
                    if index in states:
                        _add_state(collected, names[id(parameter)], states.pop(index), parameter)

            groups = groups if holder is optimizer else optimizer.param_groups
            for packed, group in zip(groups, optimizer.param_groups, strict=True):
                if keys := [f"group/{names[id(parameter)]}" for parameter in group["params"]]:
                    collected.add(keys[0], _settings(packed))
                for key in keys[1:]:
                    collected.alias(key, keys[0])
            empty = [_settings(group) for group in groups if not group["params"]]
            if rest or states or empty:
                others = {"rest": rest, "state": states, "empty_groups": empty}
                collected.add(f"optimizer/{number}", others)

    def misfits(self, saved: Saved) -> list[str]:
        """Why the save cannot be loaded into these optimizers."""
        if self._names and not any(key.startswith("group/") for key in saved.keys):
            return ["it was saved without an optimizer"]
        return [
            f"it has no group/{n}" for n in sorted(self._names) if f"group/{n}" not in saved.keys
        ]

    def warn_of_unused(self, saved: Saved, is_elsewhere: Callable[[str], bool]) -> None:
        """Name the parameters that were being optimised, and no longer are."""
        before = {key.removeprefix("group/") for key in saved.keys if key.startswith("group/")}
        unused = sorted(n for n in before - self._names if not is_elsewhere(n.partition("#")[0]))
        if unused and self._optimizers:
            warnings.warn(
                f"the checkpoint has optimizer state for {len(unused)} parameter(s) that no given "
                f"optimizer has, which is left out: {', '.join(unused[:3])}",
                stacklevel=1,
            )

    def read(self, saved: Saved) -> list[dict[str, Any]]:
        """A state dict for each optimizer. Changes nothing."""
        keys: dict[str, list[str]] = defaultdict(list)
        for key in sorted(key for key in saved.keys if key.startswith("state/")):
            name = key.removeprefix("state/").rpartition("/")[0]
            while name and f"group/{name}" not in saved.keys:  # version 1 may have a / in KEY
                name = name.rpartition("/")[0]
            keys[name].append(key)
        return [self._read(saved, number, keys) for number in range(len(self._optimizers))]

    def _read(self, saved: Saved, number: int, keys: dict[str, list[str]]) -> dict[str, Any]:
        optimizer, names = self._optimizers[number]
        held = [p for group in _state_holder(optimizer).param_groups for p in group["params"]]
        shared = [f"group/{name}" for name in names.values()]
        shared += {f"optimizer/{number}"} & saved.keys
        values = saved.read(
            [*((key, None) for key in shared), *((k, p) for p in held for k in keys[names[id(p)]])]
        )
        others = values.get(f"optimizer/{number}", {"rest": {}, "state": {}, "empty_groups": []})
        states, groups, empty = dict(others["state"]), [], iter(others["empty_groups"])
        index = 0
        for group in optimizer.param_groups:
            members = [names[id(parameter)] for parameter in group["params"]]
            settings = _common_settings(members, values) if members else next(empty, {})
            groups.append({**group, **settings, "params": list(range(index, index + len(members)))})
            for name in members:
                prefix = f"state/{name}/"
                state = {k.removeprefix(prefix): values[k] for k in keys[name] if k in values}
                if state:
                    states[index] = state.get("", state)
                index += 1
        return {**others["rest"], "state": states, "param_groups": groups}

    def load(self, state_dicts: list[dict[str, Any]]) -> None:
        """Overwrite the optimizers with what `read` gave."""
        for (optimizer, _), state_dict in zip(self._optimizers, state_dicts, strict=True):
            optimizer.load_state_dict(state_dict)


def _add_state(collected: Collected, name: str, state: Any, parameter: Tensor) -> None:
    if isinstance(state, dict) and all(isinstance(k, str) and k and "/" not in k for k in state):
        for key, value in state.items():
            collected.add(f"state/{name}/{key}", value, parameter)
    else:
        collected.add(f"state/{name}/", state, parameter)


def _common_settings(members: list[str], values: dict[str, Any]) -> dict[str, Any]:
    """Those of parameters that now share a group."""
    first = values[f"group/{members[0]}"]
    for name in members[1:]:
        other = values[f"group/{name}"]
        for key in first | other:
            if not _same(first.get(key), other.get(key)):
                raise CheckpointError(
                    f"it has {key}={first.get(key)} for {members[0]} and {key}={other.get(key)} "
                    f"for {name}, but the optimizer has them in one group: give it the groups "
                    "that it was saved with"
                )
    return first
