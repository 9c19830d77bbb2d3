"""Checkpoints that any number of ranks can load, through `torch.distributed.checkpoint`.

    DIR/checkpoint.json   {"version": 1, "data": "save-7", "extra": {...}}
    DIR/save-7/           the tensors

The manifest is replaced by rename once the new data is whole, and only then is older data removed.
In the data, `model/NAME` is an entry of the state dict, `state/NAME/KEY` the optimizer's state for
that parameter, and `group/NAME` the settings of its group. Going by names, and not by groups, lets
the groups differ between saving and loading, as they do between one rank and several.
"""

import json
import os
import re
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from overlap._torch_private import shard_sizes, uncompiled_name
from overlap.errors import CheckpointError, require_types
from overlap.integrations.ddp import unwrap
from overlap.runtime.guard import pipeline_of

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"
_DATA = re.compile(r"save-(\d+)")


def on_first_rank(action: Callable[[], Any], purpose: str) -> Any:
    """Run `action` on rank 0, and give every rank its result or its error."""
    outcome: list[Any] = [None, None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:  # whatever it is, the other ranks are waiting
            outcome[1] = f"cannot {purpose}: {type(error).__name__}: {error}"
    if dist.is_initialized():
        dist.broadcast_object_list(outcome, src=0)
    if outcome[1]:
        raise CheckpointError(outcome[1])
    return outcome[0]


@contextmanager
def _explained(purpose: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*single process.*")
            yield
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise CheckpointError(f"cannot {purpose}: on rank {rank}, {cause!r}") from error
    except OSError as error:
        raise CheckpointError(f"cannot {purpose}: {error}") from error


def _optimized(model: nn.Module, optimizer: Optimizer) -> Iterator[tuple[str, Tensor, Any]]:
    """The name of each of the optimizer's parameters, the parameter, and its group."""
    names = {id(parameter): uncompiled_name(name) for name, parameter in model.named_parameters()}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise CheckpointError(
                    "the optimizer has a parameter that the model has not: create it after "
                    "parallelize and fully_shard"
                )
            yield names[id(parameter)], parameter, group


def _saves(folder: Path) -> dict[int, Path]:
    return {int(m[1]): path for path in folder.iterdir() if (m := _DATA.fullmatch(path.name))}


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Save the model and the optimizer. Every rank calls it, on a shared file system.

    It replaces the checkpoint in `directory`, which stays whole until the new one is. `extra` is
    rank 0's, and anything that JSON can hold, such as the position in the data.
    """
    require_types(model=(model, nn.Module))
    folder, model, purpose = Path(directory), unwrap(model), f"save a checkpoint in {directory}"
    state = {f"model/{uncompiled_name(name)}": value for name, value in model.state_dict().items()}
    _of_other_stages(model, set(state))
    for name, parameter, group in _optimized(model, optimizer) if optimizer else ():
        assert optimizer is not None
        state[f"group/{name}"] = {
            k: v for k, v in group.items() if k not in ("params", "param_names")
        }
        for key, value in optimizer.state.get(parameter, {}).items():
            state[f"state/{name}/{key}"] = value

    def begin() -> tuple[str, str]:
        if json.loads(json.dumps(extra)) != extra and extra is not None:
            raise ValueError("extra must come back from JSON unchanged: use string keys and lists")
        folder.mkdir(parents=True, exist_ok=True)
        data = f"save-{max(_saves(folder), default=0) + 1}"
        return data, json.dumps(
            {"version": FORMAT_VERSION, "data": data, "extra": dict(extra or {})}
        )

    def commit() -> None:
        draft = folder / f"{MANIFEST}.new"
        with draft.open("w", encoding="utf-8") as file:
            file.write(manifest)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / MANIFEST)
        for path in _saves(folder).values():
            if path.name != data:
                shutil.rmtree(path, ignore_errors=True)

    data, manifest = on_first_rank(begin, purpose)
    with _explained(purpose):
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
        dcp.save(state, checkpoint_id=folder / data, planner=planner)
    on_first_rank(commit, purpose)


def read_manifest(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """The manifest, if this version can read its checkpoint. Every rank calls it."""
    path = Path(directory) / MANIFEST
    manifest = on_first_rank(lambda: json.loads(path.read_bytes()), f"read {path}")
    version = manifest.get("version") if isinstance(manifest, dict) else None
    if version != FORMAT_VERSION or not _DATA.fullmatch(str(manifest.get("data"))):
        raise CheckpointError(
            f"{path} is damaged, or has format version {version} and not {FORMAT_VERSION}"
        )
    return manifest


def load_checkpoint(
    directory: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Load a checkpoint in place, whatever ranks and wrapper saved it, and return its `extra`.

    Parts of it are pickles, so load only checkpoints that you trust.
    """
    require_types(model=(model, nn.Module))
    manifest, model = read_manifest(directory), unwrap(model)
    data, purpose = Path(directory) / manifest["data"], f"load the checkpoint in {directory}"
    with _explained(purpose):
        metadata = dcp.FileSystemReader(data).read_metadata()
    stored = metadata.state_dict_metadata
    current = model.state_dict()
    state: dict[str, Any] = {
        f"model/{uncompiled_name(name)}": value for name, value in current.items()
    }
    optimized = list(_optimized(model, optimizer)) if optimizer else []
    needed = {*state, *(f"group/{name}" for name, *_ in optimized)}
    _require_fit(purpose, needed | _of_other_stages(model, needed), state, metadata, data)

    parameters = {name: parameter for name, parameter, _ in optimized}
    for key, entry in stored.items():
        kind, name, *_ = key.split("/")
        if kind == "model" or name not in parameters:
            continue
        if not isinstance(entry, dcp.TensorStorageMetadata):
            state[key] = None
        elif entry.size == parameters[name].shape:
            state[key] = torch.empty_like(parameters[name], dtype=entry.properties.dtype)
        else:
            state[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    with _explained(purpose):
        dcp.load(state, checkpoint_id=data)

    for key in state.keys() - needed:
        state[key] = _on_mesh(state[key], parameters[key.split("/")[1]])
    model.load_state_dict({name: state[f"model/{uncompiled_name(name)}"] for name in current})
    if optimizer:
        _restore(optimizer, list(parameters), state)
    return manifest["extra"]


def _of_other_stages(model: nn.Module, keys: set[str]) -> set[str]:
    """The same keys of the other ranks of a pipeline. No two may hold the same name."""
    if (pipeline := pipeline_of(model.parameters())) is None:
        return set()
    everyones: list[set[str]] = [set()] * pipeline.size()
    dist.all_gather_object(everyones, keys, group=pipeline.get_group())
    counts = Counter(key for stage in everyones for key in stage)
    if twice := sorted(key for key, count in counts.items() if count > 1):
        raise CheckpointError(
            f"several pipeline ranks have {twice[0]}: give each layer its name in the whole model"
        )
    return set(counts) - keys


def _on_mesh(value: Any, parameter: Tensor) -> Any:
    """State of another shape than its DTensor, such as Adafactor's, is whole on every rank."""
    if type(value) is Tensor and value.dim() > 0 and isinstance(parameter, DTensor):
        return DTensor.from_local(
            value.to(parameter.device), parameter.device_mesh, run_check=False
        )
    return value


def _require_fit(
    purpose: str, needed: set[str], model_state: dict[str, Any], metadata: Any, data: Path
) -> None:
    """Find what would go wrong before any weight is overwritten."""
    stored = metadata.state_dict_metadata
    missing, problems = needed - set(stored), []
    groups = {key for key in needed if key.startswith("group/")}
    if groups and not any(key.startswith("group/") for key in stored):
        missing, problems = missing - groups, ["it was saved without an optimizer"]
    problems += [f"it has no {key}" for key in sorted(missing)]
    problems += [
        f"the model has no {k}" for k in stored if k.startswith("model/") and k not in needed
    ]
    for key, value in model_state.items():
        size = getattr(stored.get(key), "size", None)
        if size is not None and size != value.shape:
            problems.append(f"its {key} is {list(size)}, but the model's is {list(value.shape)}")
    for name, end in shard_sizes(metadata).items():
        if not (data / name).is_file() or (data / name).stat().st_size < end:
            problems.append(f"the shard {name} is missing or cut short")
    if problems:
        raise CheckpointError(f"cannot {purpose}: {'; '.join(problems[:3])}")


def _restore(optimizer: Optimizer, names: list[str], state: dict[str, Any]) -> None:
    """`names` are in the optimizer's order, by which its state dict numbers the parameters."""
    numbers = {name: number for number, name in enumerate(names)}
    packed: dict[str, Any] = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}
    for group in packed["param_groups"]:
        if group["params"]:
            group.update(state[f"group/{names[group['params'][0]]}"])
    for key, value in state.items():
        kind, name, *rest = key.split("/", 2)
        if kind == "state":
            packed["state"].setdefault(numbers[name], {})[rest[0]] = value
    optimizer.load_state_dict(packed)
