"""What NCCL and PyTorch's back ends for it are told, and that its calls only queue."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

import overlap
from overlap.a2a import network
from overlap.distributed import nccl, world
from tests.integrations.loops import batches, both_ways, make, square
from tests.ranks import Pool, new_runtime


@pytest.mark.parametrize(("version", "blocking"), [("2.14.1+cu130", "1"), ("2.15.0+cu130", "0")])
def test_our_group_never_waits_on_the_host_and_can_be_aborted(monkeypatch, version, blocking):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", mock.Mock(), raising=False)
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_BLOCKING_WAIT": "the user's"})
    group = SimpleNamespace(
        health=SimpleNamespace(timeout=1),
        new_process_group=lambda _, __, options: (dict(os.environ), options),
    )
    seen, options = network._new_nccl_group(group, 8)
    assert seen == {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_BLOCKING_WAIT": blocking}
    assert options.config.blocking == 0
    assert os.environ == {"TORCH_NCCL_BLOCKING_WAIT": "the user's"}


@pytest.mark.parametrize(
    ("before", "after"), [({}, "1"), ({"NCCL_LAUNCH_ORDER_IMPLICIT": "0"}, "0")]
)
def test_launches_are_ordered_unless_the_user_says_otherwise(monkeypatch, before, after):
    monkeypatch.setattr(os, "environ", dict(before))
    world.join(torch.device("cuda", 0), 1)
    assert os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] == after


@pytest.mark.parametrize(("gpus", "shared"), [((0, 1), False), ((1, 1), True)])
def test_the_new_back_end_is_given_the_device(monkeypatch, gpus, shared):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.16.0"))
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda d: SimpleNamespace(uuid=d.index)
    )
    store, devices = dist.HashStore(), [torch.device("cuda", index) for index in gpus]

    def bind(rank):
        return nccl.bind(store, rank, 2, devices[rank], timedelta(seconds=30))

    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(bind, range(2))) == devices
    assert ("NCCL_HOSTID" in os.environ) == shared


def warns_of_blocking(blocks):
    call = network.Network._call

    def blocking_call(*arguments):
        call(*arguments)
        torch.cuda.current_stream().synchronize()

    with (
        mock.patch.object(network.Network, "_call", blocking_call if blocks else call),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        new_runtime(device="cuda", transport="collective").close()
    return any("block the host" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [False, True])
def test_start_up_says_whether_calls_block_the_host(pools, blocks):
    assert pools(2, "cuda").run(warns_of_blocking, blocks) == [blocks] * 2


def collective_in_a_confined_loss():
    with new_runtime(device="cuda", transport="host", confine_dense=True, timeout=60) as runtime:

        def loss(model, x):
            scale = torch.ones(2**22, device=runtime.device)  # enough for every channel
            dist.all_reduce(scale)
            return square(model, x) * scale.mean()

        both_ways(lambda: overlap.replicate(make(runtime), runtime), loss, batches(runtime, (9, 5)))


@pytest.mark.gpu
def test_a_synchronous_collective_with_many_channels_in_a_confined_loss(monkeypatch):
    monkeypatch.setenv("NCCL_MIN_NCHANNELS", "32")
    pool = Pool(2, "cuda")
    try:
        pool.run(collective_in_a_confined_loss)
    finally:
        pool.stop()
