import pytest
import torch

from tests.a2a.puts import loopback


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    return loopback.build(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def gpu_ranks(plugin):
    if torch.cuda.nccl.version()[:2] != (2, 28):
        pytest.skip("the loopback plugin is for NCCL 2.28")
    pool = loopback.LoopbackPool(4, plugin)
    yield pool
    pool.stop()


@pytest.fixture
def four_ranks(request, pools, device):
    return pools(4, "cpu") if device == "cpu" else request.getfixturevalue("gpu_ranks")


@pytest.fixture(params=[2, 1], ids=["2 nodes of 2", "4 nodes of 1"])
def on_nodes(request, four_ranks, device):
    """Calls `function(settings, ...)` on each rank."""
    settings = {"device": device, "network": "kernels", "ranks_per_node": request.param}

    def run(function, *arguments, transport="peer", **more):
        return four_ranks.run(function, settings | {"transport": transport} | more, *arguments)

    return run
