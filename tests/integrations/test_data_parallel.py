"""DDP and FSDP2 against one process, by raw gradients: Adam would hide a wrong factor."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import overlap
from overlap.errors import ConfigError
from overlap.integrations.wrapped import unwrap
from overlap.runtime.sharding import local
from tests.integrations.models import WRAPPERS, batch, gradients, make, weights, whole
from tests.ranks import shared_runtime


@contextmanager
def accumulating(model):
    if hasattr(model, "set_requires_gradient_sync"):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():
            yield


def three_steps(settings, wrapper, frozen=False, runtime=None):
    """Each step is an evaluation and two accumulated batches."""
    runtime = runtime or shared_runtime(**settings)
    model = make(runtime, "none")
    for block in model if frozen else ():
        block.moe.experts.requires_grad_(False)
    calls = []
    model[0].moe.experts.register_forward_hook(lambda *_: calls.append(1))
    options = {"reshard_after_forward": True} if wrapper == "fsdp" else {}
    model = {"ddp": overlap.replicate, "fsdp": overlap.fully_shard}[wrapper](
        model, runtime, **options
    )
    if wrapper == "ddp":
        model.to(runtime.device)  # swaps the DTensors' insides
    optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.1, foreach=True)
    seen = [weights(model)]
    for step in range(3):
        with torch.no_grad():
            model(batch(runtime, 99))
        with accumulating(model):
            model(batch(runtime, 2 * step)).square().mean().backward()
        model(batch(runtime, 2 * step + 1)).square().mean().backward()
        seen += [gradients(model), float(overlap.clip_grad_norm_(model.parameters(), 1.0))]
        optimizer.step()
        optimizer.zero_grad()
    assert len(calls) == 9
    assert (unwrap(model)[0].moe.experts.down_proj.requires_grad) != frozen
    return [*seen, weights(model)]


def assert_like_one_process(results, device, frozen=False):
    alone = three_steps({"device": device}, "ddp", frozen)
    for result in results:
        torch.testing.assert_close(result, alone, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("ep_size", [1, 2, 4])
@pytest.mark.quick(ep_size=2)
def test_four_ranks_train_like_one(pools, device, wrapper, ep_size):
    settings = {"device": device, "ep_size": ep_size}
    assert_like_one_process(pools(4, device).run(three_steps, settings, wrapper), device)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_frozen_experts(pools, wrapper):
    settings = {"device": "cpu", "ep_size": 2, "transport": "host"}
    results = pools(4, "cpu").run(three_steps, settings, wrapper, frozen=True)
    assert_like_one_process(results, "cpu", frozen=True)


class Skipping(nn.Module):
    """With no rows it uses neither its weights nor its input, and else them in changing order."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.full((2, 4), value)) for value in (2.0, 3.0))

    def forward(self, x, flip):
        first, second = (self.b, self.a) if flip else (self.a, self.b)
        return {"y": x * first[0] * second[0] if len(x) else torch.zeros_like(x)}


class TwoOfThem(nn.Module):
    def __init__(self, runtime):
        super().__init__()
        self.runtime, self.dense = runtime, nn.Parameter(torch.ones(4))
        self.one, self.other = (runtime.shard_experts(Skipping()) for _ in range(2))

    def forward(self, x, ids):
        x = x * self.dense
        for experts in (self.one, self.other):
            got = self.runtime.dispatch(x, ids, torch.ones(1, 1), 2)
            rows = experts(got.x[got.topk_ids[:, 0] == 0], self.runtime.rank)["y"].mul_(
                1
            )  # in place
            x = self.runtime.combine(rows.sum(0, keepdim=True), got)
        return x


def a_replica_idles(wrapper):
    runtime = shared_runtime(device="cpu", ep_size=1)
    model, seen = WRAPPERS[wrapper](TwoOfThem(runtime), runtime), []
    for step in range(2):
        ids = torch.tensor([[int(step == 0 and runtime.rank == 1)]])
        model(torch.ones(1, 4), ids).sum().backward()
        seen.append([float(whole(p.grad).flatten()[0]) for p in model.parameters()])
        model.zero_grad()
    return seen


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_own_experts_that_one_replica_does_not_use(pools, wrapper):
    want = [[18, 9, 6, 9, 6], [36, 18, 12, 18, 12]]
    assert pools(2, "cpu").run(a_replica_idles, wrapper) == [want] * 2


def plain_ddp():
    with pytest.raises(ConfigError, match=r"plain DDP.*overlap\.replicate"):
        nn.parallel.DistributedDataParallel(make(shared_runtime(device="cpu"), "none"))


def test_plain_ddp_is_refused(pools):
    pools(2, "cpu").run(plain_ddp)


def strided_groups(wrapper):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "copies"))
    with overlap.Runtime(device="cpu", mesh=mesh) as runtime:
        assert (runtime.ep_rank, runtime.ep_size) == (runtime.rank // 2, 2)
        return three_steps({}, wrapper, runtime=runtime)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_mesh_of_the_users_own(pools, wrapper):
    assert_like_one_process(pools(4, "cpu").run(strided_groups, wrapper), "cpu")


def test_fsdp_in_a_single_process():
    try:
        assert_like_one_process([three_steps({"device": "cpu"}, "fsdp")], "cpu")
    finally:
        torch.distributed.destroy_process_group()


def born_on_meta(ep_size):
    runtime = shared_runtime(device="cpu", ep_size=ep_size)
    torch.manual_seed(3)
    usual = overlap.MoE(16, 8, 4, 2, runtime).experts
    with torch.device("meta"):
        layer = overlap.MoE(16, 8, 4, 2, runtime, bias_step=0.1)
        assert layer(torch.empty(5, 16)).shape == (5, 16)
    overlap.fully_shard(layer, runtime).to_empty(device="cpu")
    for module in (usual, layer.router, layer.experts):
        torch.manual_seed(4)
        module.reset_parameters()
    torch.testing.assert_close(weights(layer.experts), weights(usual), rtol=0, atol=0)
    assert len(weights(layer)["router.weight"].unique(dim=0)) == 4
    assert layer(batch(runtime, 0)).isfinite().all()


@pytest.mark.parametrize("ep_size", [2, 4])
def test_a_layer_made_on_the_meta_device(pools, ep_size):
    pools(4, "cpu").run(born_on_meta, ep_size)


def test_sizes_that_do_not_fit_are_named():
    with pytest.raises(ConfigError, match="ep_size is 2, which does not divide the 1 rank"):
        overlap.Runtime(device="cpu", ep_size=2)
    with pytest.raises(ConfigError, match=r"must be \[num_experts, ...\]; it has weight \[3, 2\]"):
        shared_runtime(device="cpu").shard_experts(
            nn.ParameterDict({"weight": torch.ones(3, 2), "x": torch.ones(2)})
        )


def only_experts_train():
    runtime = shared_runtime(device="cpu", ep_size=1)
    torch.manual_seed(runtime.rank)
    layer = overlap.MoE(16, 8, 4, 2, runtime).requires_grad_(False)
    model = overlap.replicate(layer, runtime)
    layer.experts.requires_grad_()
    model(batch(runtime, 0)).sum().backward()
    return weights(model), gradients(model)


def test_replicas_agree_when_only_experts_train(pools):
    torch.testing.assert_close(*pools(2, "cpu").run(only_experts_train), rtol=0, atol=0)


def mixed_precision():
    runtime, seen = shared_runtime(device="cpu"), []
    model = nn.Sequential(overlap.MoE(16, 8, 4, 2, runtime), nn.Linear(16, 1))
    overlap.fully_shard(model, runtime, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    model[0].experts.register_forward_hook(lambda _, args, y: seen.extend([args[2].dtype, y.dtype]))
    model(batch(runtime, 0)).sum().backward()
    assert seen == [torch.float32, torch.bfloat16]
    largest = max(grad.abs().max() for grad in gradients(model).values())
    assert overlap.clip_grad_norm_(model.parameters(), 1, torch.inf) == largest


def test_mixed_precision_and_an_empty_shard(pools):
    pools(2, "cpu").run(mixed_precision)


def clip(device):
    runtime = shared_runtime(device=device)
    experts = overlap.MoE(1, 1, 2, 1, runtime).experts
    dense = nn.Parameter(torch.zeros(1, device=runtime.device))

    def norm(mine, dense_grad):
        experts.down_proj.grad = torch.zeros_like(experts.down_proj)
        local(experts.down_proj.grad).fill_(mine[runtime.rank])
        dense.grad = torch.full_like(dense, dense_grad)
        return float(overlap.clip_grad_norm_([*experts.parameters(), dense, dense], 1.0))

    assert norm((20**0.5, 10), 0) == pytest.approx(10.954, abs=1e-3)
    assert norm((3, 4), 12) == pytest.approx(13)
    assert float(dense.grad) == pytest.approx(12 / 13)
    assert float(local(experts.down_proj.grad)) == pytest.approx((3 + runtime.rank) / 13)
    assert norm((1, torch.inf), 0) == torch.inf


def test_clipping_counts_each_parameter_once(pools, device):
    pools(2, device).run(clip, device)
