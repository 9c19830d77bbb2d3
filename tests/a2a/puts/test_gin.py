"""The kernels that put and wait: their compilation, their arguments, and on a GPU their work."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a.faults import Problem
from overlap.a2a.puts import gin
from overlap.a2a.puts.communicator import LAYOUTS, Communicator
from overlap.a2a.puts.port import Put, Run, Slots, Tag, Window
from overlap.cuda import Stream
from overlap.cuda.compiler import PACKAGE
from overlap.cuda.nvcc import Toolkit, host_library
from overlap.distributed import Health
from overlap.errors import DeviceError, ExchangeError
from overlap.runtime.sharding import local
from tests.a2a.puts.loopback import LoopbackPool, loading_kernels
from tests.cases import Case, build, forward
from tests.driver_stub import stubbed_driver
from tests.ranks import Pool, new_runtime, shared_runtime
from tests.runtime.test_capacity import Captured, on_hopper

CPU, FULL, RAIL = torch.device("cpu"), 1, 2
#: Those of torch 2.11 and 2.13, and the newest.
NCCLS = ["nvidia-nccl-cu13==2.28.9", "nvidia-nccl-cu13==2.29.7", "nvidia-nccl-cu13"]


def installed(folder, *packages):
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*command, *packages], check=True)
    return folder


@pytest.fixture(scope="module")
def nvcc(tmp_path_factory):
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    folder = installed(tmp_path_factory.mktemp("nvcc"), *project["optional-dependencies"]["gin"])
    return str(next(folder.rglob("bin/nvcc")))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("nccl", NCCLS)
def test_they_compile_against_each_nccl(nvcc, nccl, tmp_path):
    toolkit = Toolkit(nvcc, str(installed(tmp_path, nccl) / "nvidia/nccl/include"))
    for source in gin.sources(toolkit):
        for architecture in ("sm_80", "sm_90a", "sm_100"):
            assert source.compile(architecture).startswith(b"\x7fELF")
    layouts = host_library(LAYOUTS, toolkit)
    needs = (ctypes.c_int * (layouts.requirements_bytes() // 4))()
    for status, connection in ((1, FULL), (0, RAIL)):  # the properties stay zero: no full GIN
        query = ctypes.CFUNCTYPE(ctypes.c_int)(lambda status=status: status)
        layouts.require(needs, 12345, 678, query, None)
        at = list(needs).index(12345)
        assert needs[at - 1 : at + 2] == [1, 12345, 678]
        assert layouts.header_version() < 22907 or needs[at + 2] == connection

    library = SimpleNamespace(abs_path=str(tmp_path / "nvidia/nccl/lib/libnccl.so.2"))
    with mock.patch("cuda.pathfinder.load_nvidia_dynamic_lib", return_value=library):
        Communicator(None, CPU, toolkit).close()
        with (
            mock.patch.object(layouts, "header_version", return_value=22703),
            pytest.raises(DeviceError, match=r"torch has loaded NCCL 2.*those of 2\.27\.3"),
        ):
            Communicator(None, CPU, toolkit)


def test_a_missing_compiler_names_the_extra():
    with (
        mock.patch("cuda.pathfinder.find_nvidia_binary_utility", return_value=None),
        pytest.raises(DeviceError, match=r"nvcc is missing: pip install .*\[gin\]"),
    ):
        Toolkit.installed()


def test_an_old_nccl_is_named(tmp_path):
    with pytest.raises(DeviceError, match=r"cannot send from kernels: that needs 2\.28"):
        host_library(LAYOUTS, Toolkit("nvcc", str(tmp_path)))


@pytest.fixture
def stubbed_port():
    """Rank 4 of the rail 1, 4, 7, with neither NCCL nor a GPU."""
    rail = SimpleNamespace(health=Health(CPU, 2), members=[1, 4, 7], rank=1, size=3)
    nccl = mock.Mock(**{"return_value.connect.return_value": torch.zeros(8)})
    with (
        stubbed_driver() as stub,
        mock.patch.object(gin, "Communicator", nccl),
        mock.patch.object(Toolkit, "installed"),
        mock.patch.object(torch.cuda, "synchronize"),
    ):
        port = gin.GinPort(rail, CPU, 6)
        port.compile()
        port.connect()
        nccl.return_value.connect.assert_called_once_with(18, 3)
        yield port, stub
        port.close()
        assert stub.log[-1][0] == "put" and stub.log[-1][2].runs == 0, "it must drain its puts"
        rail.health.close()


def test_a_plan_serves_puts_of_any_size(stubbed_port):
    (port, stub), stream = stubbed_port, Stream.of_caller(CPU)
    slots, rows = Slots.of(CPU, *[range(3)] * 3), torch.ones(3, dtype=torch.int32)
    for size, counted in ((1, rows), (2**33, None)):
        runs = [Run(size, 2 * size, 16), Run(3 * size, 4 * size, 8)]
        port.put(stream, 5, Put(Window(rows, 2**47), slots, runs, 9, counted), "the pass")
        args = stub.log[-1][2]
        assert [*args.source, *args.target] == [size, 3 * size, 2 * size, 4 * size]
        assert (args.window, list(args.row_bytes), args.runs) == (2**47, [16, 8], 2)
        assert (args.slot_rows, args.signal, args.slots) == (9, 5, slots.table.data_ptr())
        assert args.rows == (None if counted is None else rows.data_ptr())
    for tag in (None, Tag(rows, 2**32 - 1, 3)):
        port.wait(stream, 4, tag)
        args = stub.log[-1][2]
        assert (args.tags, args.tag, args.layer) == (
            (rows.data_ptr(), *tag[1:]) if tag else (None, 0, 0)
        )
        assert (args.signal, args.rail.nodes, args.rail.me, args.rail.patience) == (4, 3, 1, 2e9)


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem.LATE, "rank 7 did not come to the pass"),
        (Problem.OUT_OF_STEP, "rank 7 is at anoth"),
    ],
)
def test_what_a_kernel_reports_fails_the_job_unasked(stubbed_port, problem, message):
    port, _ = stubbed_port
    put = Put(Window(torch.zeros(1)), Slots.of(CPU, *[range(3)] * 3), [Run(0, 0, 1)], 1)
    port.put(Stream.of_caller(CPU), 5, put, "the pass")
    port._fault[:], end = (problem, 5, 1, 2, 0), time.monotonic() + 30
    while not port.health.flag[0] and time.monotonic() < end:
        time.sleep(0.01)
    with pytest.raises(ExchangeError, match=message):
        port.health.raise_if_failed()


def replays(settings, expert_dtype):
    case = Case(tokens=(128, 100, 0, 9), hidden=128, intermediate=128, expert_dtype=expert_dtype)
    nccl = shared_runtime(device="cuda", ranks_per_node=settings["ranks_per_node"])
    with new_runtime(**settings, capacity_factor=4, timeout=60) as runtime:
        case = case.on(runtime)
        with loading_kernels():
            captured = Captured(case, runtime)
        runtime.engine.group.gather(None, "replay")  # the plugin's copies would spoil a capture
        for picks in (None, ((2, 3),), ((0, -1), (1, 0))):
            now = replace(case, picks=picks)
            captured.replay(now)
            want = forward(now, build(now, nccl))()
            assert all(torch.equal(captured.results[name], want[name]) for name in want)


@on_hopper
@pytest.mark.parametrize("each", [2, 1])
@pytest.mark.parametrize("expert_dtype", ["bf16", "fp8"])
def test_a_graph_gives_the_bits_of_nccl(gpu_ranks, each, expert_dtype):
    settings = {"device": "cuda", "network": "kernels", "ranks_per_node": each}
    gpu_ranks.run(replays, settings, expert_dtype)


def kernels_of_a_step():
    runtime = shared_runtime(device="cuda", network="kernels", ranks_per_node=2, comm_sms=8)
    case = Case(tokens=(500,) * 4, hidden=128).on(runtime)
    layer = build(case, runtime)
    with loading_kernels():
        forward(case, layer)()
    with torch.profiler.profile() as profile:
        forward(case, layer)()
        runtime.check()
    used = runtime.partition.sms_used()
    assert 0 < len(used["comm"]) <= 8 and not used["comm"] & used["compute"]
    return {event.name for event in profile.events() if event.device_type.name == "CUDA"}


@pytest.mark.gpu
def test_no_kernel_is_nccls_and_ours_keep_to_the_comm_sms(gpu_ranks):
    for names in gpu_ranks.run(kernels_of_a_step):
        assert {"put", "wait", "dispatch", "combine"} <= names
        assert not [name for name in names if "nccl" in name.lower()]


def loses_a_node(settings, how, folder):
    """The survivors write what they saw, since a pool stops when a rank has gone."""
    runtime = new_runtime(**settings, network="kernels", ranks_per_node=2, timeout=8)
    case = Case(tokens=(8,) * 4).on(runtime)
    layer = build(case, runtime)
    optimizer = torch.optim.SGD(overlap.param_groups(layer), lr=1)
    before = [local(p).detach().clone() for p in layer.parameters()]
    with loading_kernels():
        forward(case, layer)()
    y = layer.experts(*(part.to(runtime.device) for part in case.inputs(runtime.rank)[:3]))
    runtime.check()
    runtime.engine.group.gather(None, "go on")
    if runtime.rank >= 2:
        time.sleep(1)  # until all have left that gather
        if how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "stuck":  # its host comes to the pass, but nothing leaves it
            runtime.transport.outer.port.put = lambda *_: None
            with contextlib.suppress(ExchangeError):
                y.sum().backward()
        time.sleep(120)
    with pytest.raises(ExchangeError) as caught:
        y.sum().backward()
        optimizer.step()
    assert all(map(torch.equal, before, map(local, layer.parameters())))
    (folder / f"{runtime.rank}.part").write_text(str(caught.value))
    (folder / f"{runtime.rank}.part").rename(folder / f"{runtime.rank}.txt")


@pytest.mark.parametrize(
    ("kind", "how", "message"),
    [
        ("cpu", "killed", "ranks? [23].* does not answer"),
        pytest.param("cpu", "absent", "ranks? [23].* did not come", marks=pytest.mark.slow),
        pytest.param("cuda", "killed", "ranks? [23].* does not answer", marks=pytest.mark.gpu),
        pytest.param("cuda", "absent", "ranks? [23].* did not come", marks=pytest.mark.gpu),
        pytest.param("cuda", "stuck", "A GPU, or a link, is stuck", marks=pytest.mark.gpu),
    ],
)
def test_a_lost_node_leaves_the_weights(request, tmp_path, kind, how, message):
    pool = Pool(4, "cpu")
    if kind == "cuda":
        request.getfixturevalue("gpu_ranks").stop()
        pool = LoopbackPool(4, request.getfixturevalue("plugin"))
    pool.send(loses_a_node, {"device": kind, "transport": "peer"}, how, tmp_path)
    end = time.monotonic() + 200
    while len(said := list(tmp_path.glob("*.txt"))) < 2 and time.monotonic() < end:
        time.sleep(0.1)
    pool.stop(patience=0)
    assert len(said) == 2 and all(re.search(message, path.read_text()) for path in said)
