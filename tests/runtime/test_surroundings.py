"""What else goes on in a cluster's processes, and what its machines lack."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import overlap
from overlap.a2a import memory
from overlap.errors import DeviceError
from tests.cases import Case, assert_matches, build, forward, matches
from tests.cli.nodes import ENVIRONMENT
from tests.ranks import Pool, new_runtime, shared_runtime


def crossing(settings):
    """Half of the ranks begin an all-reduce before the layer, and half after its forward pass."""
    runtime = shared_runtime(**settings, ranks_per_node=2)
    case = Case(tokens=(8,) * 4).on(runtime)
    layer, ones = build(case, runtime), torch.ones(2**16, device=runtime.device)
    dist.all_reduce(ones)  # NCCL connects in its first call, which blocks
    early = runtime.rank % 2 and runtime.device.type == "cpu"  # NCCL needs one order everywhere
    work = dist.all_reduce(ones, async_op=True) if early or runtime.device.type == "cuda" else None
    backward = forward(case, layer)
    work = work or dist.all_reduce(ones, async_op=True)
    assert_matches(backward(), case, runtime)
    work.wait()
    assert ones.eq(16).all()


def test_the_programs_collectives_may_cross_ours(on_ranks):
    on_ranks(4, crossing)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
def test_foreign_kernels_that_hold_sms(transport):
    runtime = shared_runtime(device="cuda", mirror=2, transport=transport)
    case = Case(tokens=(2000,), hidden=256).on(runtime)
    layer = build(case, runtime)
    forward(case, layer)()
    for _ in range(30):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
    assert_matches(forward(case, layer)(), case, runtime)


def forked_workers(settings):
    multiprocessing.current_process().daemon = False  # or it may have no children
    matches(settings)
    loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
    for _ in loader:
        matches(settings)
    matches(settings)


@pytest.mark.quick(settings="peer")
def test_forked_data_loaders(on_ranks):
    on_ranks(2, forked_workers)


LARGE_BUFFERS = """
import os, torch, overlap
room = os.statvfs("/dev/shm")
assert room.f_blocks * room.f_frsize == 2**26
runtime = overlap.Runtime(device="cpu", mirror=2, transport="host")
x, ids = torch.rand(5000, 4096), torch.ones(5000, 1, dtype=torch.int64)
got = runtime.dispatch(x, ids, ids.float(), num_experts=2)
assert x.nbytes > 2**26 and torch.equal(runtime.combine(got.x, got), x)
"""


def test_buffers_larger_than_a_small_dev_shm():
    script = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*inside, "true"]).returncode:
        pytest.skip("needs the right to make a mount namespace")
    command = [*inside, sys.executable, "-c", LARGE_BUFFERS]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def short_of_memory(settings, warm, problem):
    with new_runtime(**settings, ranks_per_node=2) as runtime:
        case = Case(tokens=(3000,) * 4, hidden=128, top_k=4).on(runtime)
        layer, free = build(case, runtime), 2**20 if runtime.rank == 3 else 2**40
        if warm:
            forward(replace(case, tokens=(8,) * 4), layer)
        message = rf"{problem}.* rank 3 could not allocate .* needs \d+ MiB and has 1 MiB free"
        with (
            mock.patch.object(memory, "available_host_bytes", lambda: free),
            pytest.raises(overlap.OverlapError, match=message),
        ):
            forward(case, layer)
            runtime.check()
        dist.all_reduce(torch.zeros(1))


@pytest.mark.parametrize(
    ("warm", "problem"),
    [(True, r"brings one rank 6000 rows of \d+ bytes"), (False, "even the smallest buffers")],
    ids=["growing", "first call"],
)
def test_a_need_that_does_not_fit_is_refused_everywhere(pools, device, warm, problem):
    pools(4, device).run(short_of_memory, {"device": device, "transport": "host"}, warm, problem)


def test_a_real_need_beyond_the_machine_is_refused():
    group = shared_runtime(device="cpu").engine.group
    with pytest.raises(DeviceError, match=r"the node needs 1073741824 MiB and has \d+ MiB free"):
        memory.HostMemory(group, torch.device("cpu"), 2**50)


def no_peer_access():
    def refuse(*_):
        raise DeviceError("no peer access")

    with mock.patch.object(memory.DeviceMemory, "_map", refuse):
        runtime = overlap.Runtime(device="cuda")
    with runtime:
        assert runtime.transport.name == "host" and "no peer access" in runtime.transport.reason
        case = Case().on(runtime)
        assert_matches(forward(case, build(case, runtime))(), case, runtime)


@pytest.mark.gpu
def test_gpus_without_peer_access_go_through_the_host(pools):
    pools(2, "cuda").run(no_peer_access)


@pytest.mark.gpu
def test_expandable_segments_and_one_visible_gpu():
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    pool = Pool(2, "cuda")
    with mock.patch.dict(os.environ, settings, CUDA_VISIBLE_DEVICES=first):
        pool.run(matches, {"device": "cuda", "transport": "peer"})
    pool.stop()
