"""How the ranks find each other: through torchrun's environment, or through MPI."""

import atexit
import functools
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from overlap.errors import ConfigError, ExchangeError, first_line

#: Ranks start at different times, so the first meeting may take this much beyond `timeout`.
START_UP_SECONDS = 60.0
#: Set by Open MPI; by MPICH, Intel MPI and their kin; and by `srun --mpi=pmix`.
_MPI_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE": "PMI_SIZE",
    "PMIX_RANK": "SLURM_STEP_NUM_TASKS",
}
#: Slurm's comes last: under another launcher it numbers that launcher's own processes.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
LOOPBACK = "127.0.0.1"
_MOST_NAMES = 8
_POLL_SECONDS = 0.01


def _by_mpi() -> int:
    """How many ranks an MPI launcher has started, if that is what started this process."""
    if "RANK" in os.environ:
        return 1
    sizes = [os.environ.get(size, "") for sign, size in _MPI_SIZES.items() if sign in os.environ]
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def launcher() -> str | None:
    """What started this rank; None if it is alone."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else "RANK and WORLD_SIZE"
    return "MPI" if _by_mpi() > 1 else None


def size() -> int:
    """How many ranks the launcher has started."""
    return _by_mpi() if launcher() == "MPI" else int(os.environ.get("WORLD_SIZE", 1))


@functools.cache
def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ConfigError(
            f"MPI has started {_by_mpi()} ranks, which need mpi4py to find each other: "
            f'pip install "moe-overlap[mpi]" ({first_line(error)})'
        ) from error
    if MPI.COMM_WORLD.size != _by_mpi():
        raise ConfigError(
            f"the launcher has started {_by_mpi()} ranks, but mpi4py sees {MPI.COMM_WORLD.size}: "
            f"it uses {MPI.get_vendor()[0]}, so start the job with that library's mpiexec"
        )
    atexit.register(_end_job_if_failed)
    return MPI


_exit_status = 0


def _end_job_if_failed() -> None:
    from mpi4py.run import set_abort_status

    set_abort_status(_exit_status or int(hasattr(sys, "last_value")))  # set by a traceback


def end_job_at_exit(status: int) -> None:
    """Under MPI, take the other ranks down when this one exits, as torchrun does by itself.

    Otherwise it would wait for them in `MPI_Finalize`, for ever if one of them is stuck. A
    status of 0 takes that back.
    """
    global _exit_status
    _exit_status = status


@functools.cache
def _mpi_local_rank() -> int:
    node = _mpi().COMM_WORLD.Split_type(_mpi().COMM_TYPE_SHARED)
    rank = node.rank
    node.Free()
    return rank


def local_rank() -> int:
    """This rank's number on its node."""
    if "LOCAL_RANK" not in os.environ and launcher() == "MPI" and not dist.is_initialized():
        return _mpi_local_rank()
    return int(next((os.environ[name] for name in _LOCAL_RANKS if name in os.environ), 0))


def meet(seconds: float) -> tuple[dist.Store, int, int] | None:
    """The job's store, this rank's number and the number of ranks. None if it is alone."""
    if launcher() is None:
        return None
    timeout = timedelta(seconds=seconds)
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing and launcher() != "MPI":
        if size() == 1:
            return None
        raise ConfigError(f"RANK and WORLD_SIZE are set, but {missing[0]} is not: use torchrun")
    try:
        if launcher() == "MPI":
            return _meet_through_mpi(timeout)
        store, rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        return fresh(store, rank, ranks, seconds), rank, ranks
    except dist.DistError as error:
        raise ExchangeError(
            f"the ranks did not meet within {seconds:g} s ({first_line(error)}). Check "
            "that all have started, and can reach rank 0's node by its name or by MASTER_ADDR"
        ) from error


def serve(listener: socket.socket, timeout: timedelta) -> dist.TCPStore:
    """A store that takes over this socket. Left to itself, one listens on every interface."""
    host, port = listener.getsockname()
    return dist.TCPStore(host, port, None, True, timeout, master_listen_fd=listener.detach())


def on_loopback(variable: str) -> dict[str, str]:
    """The setting that keeps gloo's or NCCL's sockets on loopback, unless the user has one."""
    return {variable: os.environ.get(variable, socket.if_indextoname(1))}


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set variables that PyTorch reads as it makes a process group, for that group alone."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _meet_through_mpi(timeout: timedelta) -> tuple[dist.Store, int, int]:
    ranks = _mpi().COMM_WORLD
    hosts = ranks.allgather(_mpi().Get_processor_name())
    host = os.environ.get("MASTER_ADDR") or (hosts[0] if len(set(hosts)) > 1 else LOOPBACK)
    if ranks.rank == 0:
        port = int(os.environ.get("MASTER_PORT", 0))
        if len(set(hosts)) == 1 and host in (LOOPBACK, "localhost"):
            store = serve(socket.create_server((LOOPBACK, port)), timeout)
        else:
            store = dist.TCPStore(host, port, ranks.size, True, timeout, wait_for_workers=False)
        ranks.bcast((host, store.port))
    else:
        host, port = ranks.bcast(None)
        store = dist.TCPStore(host, port, ranks.size, False, timeout)
    return store, ranks.rank, ranks.size


def fresh(store: dist.Store, rank: int, ranks: int, seconds: float) -> dist.Store:
    """A part of `store` that nobody has used. All ranks call it.

    torchrun keeps its store when it restarts a job, with the last attempt's addresses and failure
    still in it, and its count of restarts differs between nodes. So each rank posts a new random
    name, and takes as the prefix only what rank 0 has answered to that name.
    """
    name, start = uuid.uuid4().hex, time.monotonic()
    awaited = [0] if rank else list(range(1, ranks))
    store = dist.PrefixStore("overlap", store)
    store.set(f"hello/{rank}", name)
    while time.monotonic() < start + seconds:
        if rank and store.check([f"answer/{name}"]):
            part = dist.PrefixStore(store.get(f"answer/{name}").decode(), store)
            part.set(f"joined/{rank}", "")
            return part
        if not rank:
            awaited = [other for other in awaited if not store.check([f"{name}/joined/{other}"])]
            if not awaited:
                return dist.PrefixStore(name, store)
            for key in (f"hello/{other}" for other in awaited):
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", name)
        # Ever more slowly, or ranks that wait for a late one would keep the store busy.
        time.sleep(min(_POLL_SECONDS + (time.monotonic() - start) / 10, 1))
    raise ExchangeError(f"{named(awaited)} did not come to the start-up within {seconds:g} s")


def named(ranks: Sequence[int], hosts: Mapping[int, str] | None = None) -> str:
    """The first few ranks, for an error that blames them."""
    names = [
        f"rank {rank}" + (f" on {hosts[rank]}" if hosts and rank in hosts else "")
        for rank in ranks[:_MOST_NAMES]
    ]
    more = len(ranks) - len(names)
    return " and ".join([*names, *[f"{more} more"] * (more > 0)])
