"""A model's state dict, as the entries `model/NAME`."""

import warnings
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from overlap._torch_private import is_extra_state, uncompiled_name
from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.entries import Collected, Saved
from overlap.runtime.guard import pipeline_of


class Weights:
    """This rank's part of a model."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._state = model, model.state_dict()
        self._names = {f"model/{uncompiled_name(name)}": name for name in self._state}
        tensors = (*model.parameters(), *model.buffers())
        self.device = next((t.device for t in tensors if not t.is_cpu), torch.device("cpu"))
        self._elsewhere: set[str] = set()

    def meet_other_stages(self) -> None:
        """Learn the names on the other ranks of a pipeline. No two may hold the same."""
        if (pipeline := pipeline_of(self._model.parameters())) is None:
            return
        everyones: list[list[str]] = [[]] * pipeline.size()
        dist.all_gather_object(everyones, list(self._names), group=pipeline.get_group())
        counts = Counter(key for stage in everyones for key in stage)
        if twice := sorted(key for key, count in counts.items() if count > 1):
            raise CheckpointError(
                f"several pipeline ranks have {twice[0]}: give each layer its name in the whole "
                "model"
            )
        self._elsewhere = set(counts) - set(self._names)

    def is_elsewhere(self, name: str) -> bool:
        """Whether another stage of the pipeline has this parameter."""
        return f"model/{name}" in self._elsewhere

    def collect(self, collected: Collected) -> None:
        """Add them to a save."""
        parameters = self._model.named_parameters(remove_duplicate=False)
        keys = {f"model/{uncompiled_name(name)}" for name, _ in parameters}
        for key, name in self._names.items():
            if key in keys or (self._is_tensor(key) and type(self._state[name]) is not Tensor):
                collected.add_weight(key, self._state[name])
            else:
                collected.add(key, self._state[name])

    def _is_tensor(self, key: str) -> bool:
        """Whether it is a parameter or a buffer, and so has a fixed shape."""
        return isinstance(self._state[self._names[key]], Tensor) and not is_extra_state(key)

    def misfits(self, saved: Saved) -> list[str]:
        """Why the save cannot be loaded into this model."""
        ours = self._names.keys() | self._elsewhere
        problems = [f"it has no {key}" for key in sorted(ours - saved.keys)]
        problems += [
            f"the model has no {key}"
            for key in sorted(saved.keys - ours)
            if key.startswith("model/")
        ]
        for key in filter(self._is_tensor, self._names):
            value, entry = self._state[self._names[key]], saved.stored.entries.get(key)
            if entry and not saved.fits(key, value.shape):
                problems.append(
                    f"its {key} is {list(entry[0])}, but the model's is {list(value.shape)}"
                )
            if value.is_meta:
                problems.append(f"the model's {key} is on the meta device: call to_empty first")
        return problems

    def read_the_rest(self, saved: Saved) -> dict[str, Any]:
        """The entries that cannot be read straight into the model. Changes nothing."""
        direct = {k for k in self._names if self._is_tensor(k) and saved.is_shared_tensor(k)}
        rest = saved.read((key, None) for key in self._names if key not in direct)
        if saved.borrowed:
            warnings.warn(
                f"{', '.join(saved.borrowed[:3])} differed between the ranks that saved, and the "
                "number of ranks has changed: every rank gets the first one's",
                stacklevel=1,
            )
        return rest

    def load(self, saved: Saved, rest: dict[str, Any]) -> None:
        """Overwrite the model."""
        targets = {key: self._state[name] for key, name in self._names.items() if key not in rest}
        for key, value in (saved.fill(targets) | rest).items():
            self._state[self._names[key]] = value
        self._model.load_state_dict(self._state)
