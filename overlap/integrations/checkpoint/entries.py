"""A save's entries: one rank's values by name, as they are collected and as they are read back.

DCP stores each shard of a DTensor, and any other entry once, from whichever rank it likes. That is
wrong for a value that differs between the ranks, so such a value is stored for each rank, as
`rank/R/KEY`, with the layout to which it belongs.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from overlap._torch_private import local_region, map_tensors
from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.checksums import digest
from overlap.integrations.checkpoint.pickles import Pickled
from overlap.integrations.checkpoint.storage import Stored
from overlap.integrations.checkpoint.team import Team
from overlap.runtime.sharding import local, part_like

#: In place of a digest: the value belongs to this rank's shard of a parameter.
_OF_SHARD = "of a shard"


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _is_plain(value: Any) -> bool:
    """Whether DCP can store it as a tensor, and cut it up for other ranks."""
    if not isinstance(value, Tensor):
        return False
    return type(local(value)) in (Tensor, nn.Parameter) and value.layout == torch.strided


def _layout(team: Team, parameter: Tensor | None) -> list[Any]:
    return [team.size, None if parameter is None else local_region(parameter)]


def _differing(everyones: list[dict[str, str]]) -> dict[str, int]:
    """The keys whose values differ between ranks, each with the first rank that has it."""
    first: dict[str, tuple[int, str]] = {}
    differing = {}
    for rank, digests in enumerate(everyones):
        for key, theirs in digests.items():
            holder, expected = first.setdefault(key, (rank, theirs))
            if theirs != expected or theirs == _OF_SHARD:
                differing[key] = holder
    return differing


class Collected:
    """What this rank has to save."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._entries: dict[str, Tensor | Pickled] = {}
        #: The values that may differ between ranks, with the parameter that each belongs to.
        self._doubtful: dict[str, tuple[Any, Tensor | None]] = {}
        self._digests: dict[str, str] = {}
        self._loadable: set[type] = {Tensor, nn.Parameter}

    def add_weight(self, key: str, weight: Tensor) -> None:
        """A DTensor, or a tensor that data parallelism keeps the same on all ranks."""
        if weight.is_meta:
            raise CheckpointError(f"{key} is on the meta device, and has no values")
        if type(local(weight)) not in self._loadable:
            Pickled.of(key, local(weight))
            self._loadable.add(type(local(weight)))
        self._entries[key] = weight

    def add(self, key: str, value: Any, parameter: Tensor | None = None) -> None:
        """Any other value. If it is an optimizer's state, `parameter` is whose."""
        tensors = _tensors(value)
        large = any(tensor.dim() for tensor in tensors)
        if _is_plain(value) and isinstance(value, DTensor):
            self.add_weight(key, value)
        elif any(isinstance(t, DTensor) for t in tensors) or (
            large and isinstance(parameter, DTensor)
        ):
            self._doubtful[key], self._digests[key] = (value, parameter), _OF_SHARD
        elif _is_plain(value):
            self.add_weight(key, value)
            if parameter is None or not large:
                content = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
                self._doubtful[key], self._digests[key] = (value, parameter), digest(content)
        else:
            self._entries[key] = pickled = Pickled.of(key, value)
            if not all(tensor.is_cpu for tensor in tensors):  # a pickle names the rank's GPU
                pickled = Pickled.of(key, map_tensors(Tensor.cpu, value))
            self._doubtful[key], self._digests[key] = (value, parameter), digest(pickled.content)

    def alias(self, key: str, other: str) -> None:
        """The same value as `other`, which has been added."""
        tables: list[dict[str, Any]] = [self._entries, self._doubtful, self._digests]
        for table in tables:
            if other in table:
                table[key] = table[other]

    def settle(self) -> dict[str, Tensor | Pickled]:
        """Compare with the other ranks, which all call this, and return the entries for DCP."""
        team = self._team
        differing = team.merge(self._digests, _differing)

        def separate() -> None:
            for key in differing.keys() & self._doubtful.keys():
                self._entries[f"rank/{team.rank}/{key}"] = self._for_this_rank(key)
                # For other layouts a model keeps its first rank's buffers, as DDP would.
                if not key.startswith("model/") or differing[key] != team.rank:
                    self._entries.pop(key, None)

        team.each(separate)
        return self._entries

    def _for_this_rank(self, key: str) -> Pickled:
        value, parameter = self._doubtful[key]
        tensors = _tensors(value)
        for tensor in tensors:
            if isinstance(tensor, DTensor) and not (
                isinstance(parameter, DTensor)
                and (tensor.shape, tensor.placements) == (parameter.shape, parameter.placements)
            ):
                raise CheckpointError(f"{key} holds a DTensor that is not spread like a parameter")
        record = {
            "layout": _layout(self._team, parameter),
            "spread": [isinstance(tensor, DTensor) for tensor in tensors],
            "value": map_tensors(local, value),
        }
        return Pickled.of(key, record)


class Saved:
    """What a save holds for this rank."""

    def __init__(self, stored: Stored, team: Team, device: torch.device) -> None:
        self.stored, self._team, self._device = stored, team, device
        self._ranks: dict[str, set[str]] = defaultdict(set)
        for key in stored.entries:
            if key.startswith("rank/"):
                _, rank, name = key.split("/", 2)
                self._ranks[name].add(rank)
        #: All keys, whether they are stored once or for each rank.
        self.keys = {*(key for key in stored.entries if not key.startswith("rank/")), *self._ranks}
        #: The keys for which `read` gave another rank's value.
        self.borrowed: list[str] = []

    def is_shared_tensor(self, key: str) -> bool:
        """Whether it is one tensor for all ranks."""
        return key not in self._ranks and self.stored.entries[key] is not None

    def fits(self, key: str, shape: torch.Size) -> bool:
        """Whether a stored tensor can be read into one of this shape.

        The `lora_B` of E experts is [out, r * E] on one rank, and [out, r, E] on several.
        """
        size, _ = self.stored.entries[key] or (shape, None)
        refolded = ".lora_B." in key and {len(size), len(shape)} == {2, 3}
        return size == shape or (refolded and (size[0], size.numel()) == (shape[0], shape.numel()))

    def fill(self, targets: dict[str, Any]) -> dict[str, Any]:
        """`Stored.read`, for all tensors that fit."""
        refolded = {
            key: torch.empty(entry[0], dtype=entry[1], device="cpu")
            for key, target in targets.items()
            if (entry := self.stored.entries[key]) and entry[0] != target.shape
        }
        found = self.stored.read(targets | refolded)
        for key, everything in refolded.items():
            found[key] = target = targets[key]
            local(target).copy_(local(part_like(target, everything.view(target.shape))))
        return found

    def read(self, wanted: Iterable[tuple[str, Tensor | None]]) -> dict[str, Any]:
        """New values for some keys, each given with its parameter, as in `Collected.add`."""
        parameters, rank = dict(wanted), str(self._team.rank)
        mine = {key: f"rank/{rank}/{key}" for key in parameters if rank in self._ranks.get(key, ())}
        once = {key: p for key, p in parameters.items() if key in self.stored.entries}
        targets = {key: self._room(key, parameter) for key, parameter in once.items()}
        found = self.fill(targets | dict.fromkeys(mine.values()))
        values = {}
        for key, parameter in parameters.items():
            record = found[mine[key]].value(key, self._device) if key in mine else None
            if record and record["layout"] == _layout(self._team, parameter):
                values[key] = _spread_again(record["value"], record["spread"], parameter)
            elif key in once:
                values[key] = self._whole(key, found[key], parameter)
                self.borrowed += [key] * (key in self._ranks)
            else:
                raise _unfit(key)
        return values

    def _room(self, key: str, parameter: Tensor | None) -> Tensor | None:
        if (entry := self.stored.entries[key]) is None:
            return None
        size, dtype = entry
        if parameter is not None and self.fits(key, parameter.shape):
            return torch.empty_like(parameter, dtype=dtype)
        return torch.empty(size, dtype=dtype, device="cpu")

    def _whole(self, key: str, value: Any, parameter: Tensor | None) -> Any:
        if isinstance(value, Pickled):
            value = value.value(key, self._device)
            sharded = isinstance(parameter, DTensor)
            if any(isinstance(t, DTensor) or (sharded and t.dim()) for t in _tensors(value)):
                raise _unfit(key)
        elif type(value) is Tensor and value.dim() and isinstance(parameter, DTensor):
            # State of another shape than its DTensor, such as Adafactor's, is whole on every rank.
            mesh = parameter.device_mesh
            return DTensor.from_local(value.to(parameter.device), mesh, run_check=False)
        return value


def _unfit(key: str) -> CheckpointError:
    return CheckpointError(
        f"{key} cannot be divided among the ranks anew. Load it with the ranks, ep_size and "
        "wrapper that saved it, or without the optimizer"
    )


def _spread_again(value: Any, spread: list[bool], parameter: Tensor | None) -> Any:
    flags = iter(spread)

    def wrap(mine: Tensor) -> Tensor:
        if not next(flags) or not isinstance(parameter, DTensor):
            return mine
        whole = {"shape": parameter.shape, "stride": parameter.stride()}
        mesh, placements = parameter.device_mesh, parameter.placements
        return DTensor.from_local(mine, mesh, placements, run_check=False, **whole)  # type: ignore[arg-type]

    return map_tensors(wrap, value)
