"""A driver that has no green contexts."""

import pytest
import torch

from overlap.cuda import driver
from overlap.sm_partition import partition
from tests.cases import assert_matches, build, forward
from tests.ranks import new_runtime
from tests.sm_partition.test_partition import CASE


def pretend(monkeypatch, version):
    real = driver.call

    def call(name, *arguments):
        assert "Green" not in name
        return version if name == "cuDriverGetVersion" else real(name, *arguments)

    monkeypatch.setattr(driver, "call", call)


@pytest.mark.filterwarnings("error")
def test_only_green_falls_back_and_only_before_cuda_12_5(monkeypatch):
    gpu = torch.device("cuda", 0)
    pretend(monkeypatch, 12050)
    assert partition.usable_mode("green", gpu) == "green"
    pretend(monkeypatch, 12040)
    assert [partition.usable_mode(mode, gpu) for mode in ("cap", "off")] == ["cap", "off"]
    with pytest.warns(UserWarning, match=r"driver runs CUDA 12\.4.*partition: cap"):
        assert partition.usable_mode("green", gpu) == "cap"


@pytest.mark.gpu
def test_a_runtime_on_an_old_driver_says_cap_and_matches(monkeypatch):
    pretend(monkeypatch, 12020)
    with pytest.warns(UserWarning, match="green contexts are not available"):
        runtime = new_runtime(comm_sms=10, mirror=4)
    with runtime:
        assert "cap partition" in str(runtime)
        assert_matches(forward(CASE, build(CASE, runtime))(), CASE, runtime)
