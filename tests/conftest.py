import contextlib
import os

import pytest
import torch

from tests.ranks import Pool

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long")


def pytest_configure():
    # With more ranks than cores, gloo's thread wakes up, displaces the thread whose lock it needs,
    # and spins. Under this policy, which children inherit, a waking thread displaces none.
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes long: pass --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100, H200 or H800")


@pytest.fixture(scope="session")
def pools():
    made = {}
    yield lambda size, device: made.setdefault((size, device), Pool(size, device))
    for pool in made.values():
        pool.stop()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["peer", "host", "collective"])
def settings(request, device):
    """The settings of a runtime with several ranks."""
    return {"device": device, "transport": request.param}


@pytest.fixture
def on_ranks(pools, settings):
    """Calls `function(settings, ...)` on each of `size` ranks."""

    def run(size, function, *args, **kwargs):
        return pools(size, settings["device"]).run(function, settings, *args, **kwargs)

    return run
