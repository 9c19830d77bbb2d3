"""Finds this process's device and its fellow ranks."""

import atexit
import functools
import os
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from overlap._torch_private import joined_axes, stacked_meshes
from overlap.distributed import nccl, rendezvous
from overlap.errors import ConfigError, DeviceError


def choose_device(asked: str) -> torch.device:
    """Resolve the `device` setting. A GPU that is chosen for this rank becomes the current one."""
    if asked == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if asked != "auto":
            raise DeviceError(f"device is {asked}, but torch {torch.__version__} finds no GPU")
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if Path("/dev/nvidiactl").exists() and not hidden:
            warnings.warn(
                f"this machine has an NVIDIA GPU, but torch {torch.__version__} cannot use it, so "
                "overlap runs on the CPU. Install a torch that fits the driver, or set device: cpu",
                stacklevel=3,
            )
        return torch.device("cpu")

    count, index = torch.cuda.device_count(), torch.cuda.current_device()
    if ":" in asked:
        index = int(asked.partition(":")[2])
        if index >= count:
            raise ConfigError(f"device is {asked}, but this process sees {count} GPU(s)")
    elif index == 0:  # anything else is the program's own choice
        index = rendezvous.local_rank() % count
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def join(device: torch.device, timeout: float) -> None:
    """Start the default process group from the launcher's environment, if there is none yet.

    It then lasts as long as the process, since the program and later runtimes use it too. It waits
    longer than our own exchanges do, whose errors say more.
    """
    seconds = timeout + rendezvous.START_UP_SECONDS
    if device.type == "cuda":
        nccl.order_communicators()
    if dist.is_initialized() or (met := rendezvous.meet(seconds)) is None:
        return
    store, rank, size = met
    limit = timedelta(seconds=seconds)
    bound = nccl.bind(store, rank, size, device, limit)
    dist.init_process_group(_backend(device), None, limit, size, rank, store, device_id=bound)
    atexit.register(_leave)


def _backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def start_alone(device: torch.device) -> None:
    """Give a single process a process group, for the parts of PyTorch that insist on one."""
    if not dist.is_initialized():
        store = dist.HashStore()
        bound = nccl.bind(store, 0, 1, device, timedelta(seconds=rendezvous.START_UP_SECONDS))
        with rendezvous.environment(rendezvous.on_loopback("GLOO_SOCKET_IFNAME")):
            dist.init_process_group(_backend(device), None, None, 1, 0, store, device_id=bound)
        atexit.register(_leave)


# Meshes own process groups, so runtimes share them. `_world` tells a restarted job's apart.
@functools.cache
def _mesh(
    device_type: str, shape: tuple[int, ...], names: tuple[str, ...], _world: object
) -> DeviceMesh:
    return init_device_mesh(device_type, shape, mesh_dim_names=names)


@functools.cache
def _stage_mesh(
    device_type: str, stages: tuple[tuple[int, ...], ...], _world: object
) -> DeviceMesh:
    return DeviceMesh(device_type, stages, mesh_dim_names=("pp", "world"))["world"]


def stage_mesh(device: torch.device, mesh: DeviceMesh | None) -> DeviceMesh:
    """The ranks of this one's pipeline stage, on one axis. Without a pipeline that is all ranks."""
    if mesh is not None and len(teams := stages(mesh)) > 1:
        return _stage_mesh(device.type, tuple(map(tuple, teams)), dist.group.WORLD)
    start_alone(device)
    return _mesh(device.type, (dist.get_world_size(),), ("world",), dist.group.WORLD)


def stage_group(device: torch.device, mesh: DeviceMesh | None) -> dist.ProcessGroup | None:
    """Their process group. Without a pipeline it is None, the default one."""
    piped = mesh is not None and len(stages(mesh)) > 1
    return stage_mesh(device, mesh).get_group() if piped else None


def expert_mesh(
    device: torch.device, ep_size: int | None, pp_size: int | None, given: DeviceMesh | None
) -> DeviceMesh | None:
    """The ranks on the axes `dp` and `ep`, after `pp` if there is one; None for one process."""
    size = dist.get_world_size() if dist.is_initialized() else 1
    if given is None:
        pp_size = pp_size or 1
        if size % pp_size:
            raise ConfigError(f"pp_size is {pp_size}, which does not divide the {size} rank(s)")
        each, where = size // pp_size, " of a pipeline stage" * (pp_size > 1)
        ep_size = ep_size or each
        if each % ep_size:
            raise ConfigError(
                f"ep_size is {ep_size}, which does not divide the {each} rank(s){where}"
            )
        axes = slice(pp_size == 1, None)
        shape, ours = (pp_size, each // ep_size, ep_size)[axes], ("pp", "dp", "ep")[axes]
        return _mesh(device.type, shape, ours, dist.group.WORLD) if size > 1 else None

    names = getattr(given, "mesh_dim_names", None) or ()
    if "ep" not in names or given.size() != size or given.device_type != device.type:
        raise ConfigError(
            f"mesh must have all {size} ranks on {device.type}, with an axis named ep, and for a "
            f"pipeline one named pp; got {given}"
        )
    for axis, asked in (("ep", ep_size), ("pp", pp_size)):
        found = given.size(names.index(axis)) if axis in names else 1
        if asked not in (None, found):
            raise ConfigError(f"{axis}_size is {asked}, but the mesh's {axis} axis has {found}")
    if any(team != sorted(team) for team in expert_groups(given)):
        raise ConfigError("the ranks along the mesh's ep axis must be in ascending order")
    return given


def mesh_of_groups(device: torch.device, everyones: list[tuple[int, ...]]) -> DeviceMesh | None:
    """The axes `dp` and `ep`, given each rank's expert group; None for one process."""
    teams = sorted(set(everyones))
    members = sorted(rank for team in teams for rank in team)
    if members != list(range(len(everyones))) or len(set(map(len, teams))) > 1:
        raise ConfigError(
            "the ranks' expert groups must be of one size, and have each rank once; they are "
            f"{', '.join(str(list(team)) for team in teams)}"
        )
    return _mesh_of(device.type, tuple(teams), dist.group.WORLD) if len(members) > 1 else None


@functools.cache
def _mesh_of(device_type: str, teams: tuple[tuple[int, ...], ...], _world: object) -> DeviceMesh:
    return DeviceMesh(device_type, teams, mesh_dim_names=("dp", "ep"))


def other_axes(mesh: DeviceMesh, *taken: str) -> tuple[str, ...]:
    """All but those, and a pipeline's."""
    return tuple(name for name in mesh.mesh_dim_names or () if name not in ("pp", *taken))


def regrouped(mesh: DeviceMesh, *groups: tuple[str, ...]) -> DeviceMesh:
    """A mesh with one axis for each group of axes. Every rank calls it."""
    parts = [_joined(mesh, axes, dist.group.WORLD) for axes in groups]
    return stacked_meshes(parts) if len(parts) > 1 else parts[0]


@functools.cache
def _joined(mesh: DeviceMesh, axes: tuple[str, ...], _world: object) -> DeviceMesh:
    return joined_axes(mesh, axes)


def expert_groups(mesh: DeviceMesh) -> list[list[int]]:
    """The sets of ranks that each hold one copy of the experts."""
    axis = (mesh.mesh_dim_names or ()).index("ep")
    return mesh.mesh.movedim(axis, -1).reshape(-1, mesh.size(axis)).tolist()


def stages(mesh: DeviceMesh) -> list[list[int]]:
    """The sets of ranks that hold the same layers, in the pipeline's order."""
    names = mesh.mesh_dim_names or ()
    ranks = mesh.mesh.movedim(names.index("pp"), 0) if "pp" in names else mesh.mesh[None]
    return ranks.flatten(1).sort().values.tolist()
