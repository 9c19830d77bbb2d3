import pytest
import torch

import overlap
from overlap.cuda import Stream
from overlap.errors import ConfigError
from overlap.sm_partition import Lanes
from overlap.sm_partition.partition import granted_sms
from tests.cases import Case, assert_matches, build, forward
from tests.ranks import new_runtime

CASE = Case(tokens=(2048,), hidden=512, intermediate=128, experts=8, dtype=torch.bfloat16)


def test_budgets_are_rounded_up_to_pairs():
    assert [granted_sms(asked, 132) for asked in (1, 7, 20, 130)] == [2, 8, 20, 130]


@pytest.mark.parametrize("asked", [0, 131, 132, 133])
def test_impossible_budgets_are_refused_with_the_range(asked):
    with pytest.raises(ConfigError, match="from 1 to 130"):
        granted_sms(asked, 132)


def test_no_budget_needs_no_partition():
    with pytest.raises(ConfigError, match="comm_sms: must be from 1 to"):
        overlap.Runtime(comm_sms=0)
    with overlap.Runtime(comm_sms=0, partition="off", device="cpu") as runtime:
        assert "no effect on a CPU" in str(runtime)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("asked", [1, 7, 20])
def test_the_lanes_never_share_an_sm(asked, transport):
    total = torch.cuda.get_device_properties().multi_processor_count
    with new_runtime(comm_sms=asked, mirror=4, transport=transport) as runtime:
        partition = runtime.partition
        assert partition.asked_sms == asked <= partition.comm_sms
        assert partition.comm_sms + partition.compute_sms == total
        if torch.cuda.get_device_capability() == (9, 0):
            assert partition.comm_sms == asked + asked % 2
        backward = forward(CASE, build(CASE, runtime))
        in_forward = partition.sms_used()
        for stream in (partition.lanes.comm, partition.lanes.compute):
            stream.visited.zero_()
        assert_matches(backward(), CASE, runtime)
        in_backward = partition.sms_used()
    comm, compute = (in_forward[lane] | in_backward[lane] for lane in ("comm", "compute"))
    assert all((*in_forward.values(), *in_backward.values()))
    assert not comm & compute
    assert len(comm) <= partition.comm_sms and len(compute) <= partition.compute_sms


@pytest.mark.gpu
def test_the_whole_gpu_is_refused():
    total = torch.cuda.get_device_properties().multi_processor_count
    for asked in (total, total + 1):
        with pytest.raises(ConfigError, match=f"from 1 to {total - 2}"):
            overlap.Runtime(comm_sms=asked)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["cap", "off"])
def test_plain_streams_match_too(mode):
    with new_runtime(comm_sms=8, partition=mode, mirror=4) as runtime:
        total = torch.cuda.get_device_properties().multi_processor_count
        assert runtime.partition.compute_sms == (total - 8 if mode == "cap" else total)
        assert_matches(forward(CASE, build(CASE, runtime))(), CASE, runtime)


@pytest.mark.gpu
def test_one_hardware_queue_gets_a_warning(monkeypatch):
    torch.cuda.init()
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    with pytest.warns(UserWarning, match="CUDA_DEVICE_MAX_CONNECTIONS"):
        overlap.Runtime().close()


@pytest.mark.parametrize(("budget", "nccl"), [(4, 2), (6, 2), (20, 8), (132, 32)])
def test_two_hops_share_the_comm_lane(budget, nccl):
    lanes = Lanes.of(*[Stream(torch.device("cpu"), sms=budget)] * 6)
    assert lanes.network.sms == nccl
    assert lanes.send.sms + lanes.receive.sms == lanes.comm.sms == budget - nccl
