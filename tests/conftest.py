import contextlib
import gc
import os
import runpy
from pathlib import Path

import pytest
import torch

from tests.ranks import Pool, close_runtimes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STARTUP = Path(__file__).with_name("startup")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take long")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """A second worker has the cores while the first waits. A GPU's tests and long ones go alone."""
    return 0 if torch.cuda.is_available() or config.getoption("--slow") else 2


def pytest_configure():
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not torch.cuda.is_available():
        torch.set_num_threads(1)  # its helpers would spin on the cores that the ranks need
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # and so would those of NumPy in a child
        paths = filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
        runpy.run_path(str(STARTUP / "sitecustomize.py"))
    # With more ranks than cores, gloo's thread wakes up, displaces the thread whose lock it needs,
    # and spins. Under this policy, which children inherit, a waking thread displaces none.
    if hasattr(os, "SCHED_BATCH"):
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    if not torch.cuda.is_available():
        gc.freeze()  # or every collection walks all that was imported


def is_slow(item):
    quick = item.get_closest_marker("quick")
    if quick and not item.get_closest_marker("gpu"):
        kept = {name: v if isinstance(v, list) else [v] for name, v in quick.kwargs.items()}
        return any(item.callspec.params[name] not in values for name, values in kept.items())
    return item.get_closest_marker("slow")


def pytest_runtest_setup(item):
    if is_slow(item) and not item.config.getoption("--slow"):
        pytest.skip("takes long: pass --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100, H200 or H800")


@pytest.fixture(scope="session")
def every_pool():
    made = {}
    yield made
    for pool in made.values():
        pool.stop()


@pytest.fixture(scope="module")
def pools(every_pool):
    yield lambda size, device: every_pool.setdefault((size, device), Pool(size, device))
    for pool in every_pool.values():
        pool.tidy()


@pytest.fixture(scope="module", autouse=True)
def _close_this_process_runtimes():
    yield
    close_runtimes()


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
