"""`replicate` and `fully_shard` in set-ups that PyTorch's own wrappers are used in."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.errors import ConfigError
from tests.distributed.jobs import run_job
from tests.integrations.models import WRAPPERS, batch, gradients, make
from tests.integrations.test_accumulation import Collectives
from tests.integrations.test_dualpipe import MICROBATCHES, data, four_stages
from tests.ranks import shared_runtime

ZERO_BUBBLE = "ScheduleInterleavedZeroBubble"


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-6)


def scheduled(name, wrapper, **options):
    """The gradients of this rank's stages after two steps of one of PyTorch's schedules."""
    runtime = shared_runtime(device="cpu", pp_size=2, ep_size=1)
    kind, modules = getattr(pipelining, name), four_stages(runtime)
    if name == "Schedule1F1B":
        modules = [nn.Sequential(*modules[:2]), nn.Sequential(*modules[2:])]
    numbers, group = range(runtime.pp_rank, len(modules), 2), runtime.mesh.get_group("pp")
    mine = [WRAPPERS[wrapper](modules[number], runtime, **options) for number in numbers]
    stages = [
        pipelining.PipelineStage(module, number, len(modules), runtime.device, group=group)
        for module, number in zip(mine, numbers, strict=True)
    ]
    schedule = kind(stages if stages[1:] else stages[0], MICROBATCHES, nn.functional.mse_loss)
    x, target = data(runtime)
    for _ in range(2):
        nn.ModuleList(mine).zero_grad()
        schedule.step(x) if runtime.pp_rank == 0 else schedule.step(target=target)
    return {n: list(gradients(m).values()) for n, m in zip(numbers, mine, strict=True)}


def assert_like_one_process(results):
    runtime, count = shared_runtime(device="cpu"), 2 * len(results[0])
    model, (x, target) = nn.Sequential(*four_stages(runtime)), data(runtime)
    nn.functional.mse_loss(model(x), target).backward()
    grads = list(gradients(model).values())
    each = len(grads) // count
    for result in results:
        assert_close(result, {n: grads[n * each : (n + 1) * each] for n in result})


@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleaved1F1B"])
@pytest.mark.quick(name="Schedule1F1B")
def test_replicas_are_averaged_under_pytorchs_schedules(pools, name):
    assert_like_one_process(pools(4, "cpu").run(scheduled, name, "ddp"))


def refusal(wrapper):
    """The first stage refuses, and the next then loses its connection."""
    try:
        scheduled(ZERO_BUBBLE, wrapper)
    except (ConfigError, RuntimeError) as error:
        return f"{error} {error.__cause__}"


@pytest.mark.parametrize(("wrapper", "problem"), [("ddp", "unaveraged"), ("fsdp", "that reshard")])
def test_a_zero_bubble_schedule_that_would_lose_gradients_is_refused(wrapper, problem):
    assert problem in str(run_job(4, refusal, wrapper)[0])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it fails on custom autograd functions")
def test_a_zero_bubble_schedule_works_with_weights_kept(pools):
    results = pools(4, "cpu").run(scheduled, ZERO_BUBBLE, "fsdp", reshard_after_forward=False)
    assert_like_one_process(results)


class Either(nn.Module):
    def __init__(self, runtime):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(overlap.MoE(16, 8, 4, 2, runtime) for _ in range(2))

    def forward(self, x, *used, recompute=False):
        for layer in (self.layers[index] for index in used):
            x = x + (checkpoint(layer, x, use_reentrant=True) if recompute else layer(x))
        return x.square().mean()


def armed_by_hand(model, x):
    with model.no_sync():
        loss = model(x, 0, 1)
        model.reducer.prepare_for_backward([loss])
        loss.backward()


def evaluates_in_between(model, x):
    loss = model(x, 0, 1)
    with model.no_sync(), torch.no_grad():
        model(x, 0)
    loss.backward()


def skips_a_layer_at_last(model, x):
    with model.no_sync():
        model(x, 0, 1).backward()
    model(x, 1).backward()


def driven(driver):
    runtime = shared_runtime(device="cpu", ep_size=1)
    options = {"find_unused_parameters": driver is skips_a_layer_at_last}
    model = overlap.replicate(Either(runtime), runtime, **options)
    driver(model, batch(runtime, 0))
    return gradients(model)


@pytest.mark.parametrize("driver", [armed_by_hand, evaluates_in_between, skips_a_layer_at_last])
def test_replicas_are_averaged_whenever_ddp_reduces(pools, driver):
    results = pools(2, "cpu").run(driven, driver)
    for result in results:
        assert_close(result, driven(driver))


def reductions():
    runtime = shared_runtime(device="cpu", ep_size=1)
    model, counts = overlap.replicate(Either(runtime), runtime), []
    x = batch(runtime, 0).requires_grad_()
    for recompute in (False, False, False, True):  # DDP arranges its buckets in the first two
        with Collectives() as seen:
            model(x, 0, 1, recompute=recompute).backward()
        counts.append(sum("reduce" in name for name in seen.names))
    model.zero_grad()
    with model.no_sync():
        loss = model(x, 0, 1)
    loss.backward()
    return counts[2:], gradients(model)["layers.0.experts.down_proj"]


def test_replicas_are_averaged_no_more_often_than_that(pools):
    (counts, first), (_, second) = pools(2, "cpu").run(reductions)
    assert counts[0] == counts[1] and not torch.allclose(first, second)


class Sharing(nn.Module):
    def __init__(self, runtime, embedding=None):
        super().__init__()
        self.embedding, self.moe = embedding, overlap.MoE(16, 8, 4, 2, runtime)

    def forward(self, x):
        x = x + self.moe(x)
        return x if self.embedding is None else x + x @ self.embedding.weight / 8


class Shares(nn.Module):
    def __init__(self, runtime, how):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, own = nn.Embedding(16, 16), nn.Embedding(16, 16)
        shared = {"module": self.embedding, "weight": own, "between blocks": own}.get(how)
        if how == "weight":
            own.weight = self.embedding.weight
        others = (shared, own if how == "between blocks" else None, None)
        self.blocks = nn.Sequential(*(Sharing(runtime, other) for other in others))

    def forward(self, x):
        return self.blocks(x + self.embedding(x.argmax(1)))


def sharded(how, ep_size=None, wrapper="fsdp", **options):
    runtime = shared_runtime(device="cpu", ep_size=ep_size)
    model = WRAPPERS[wrapper](Shares(runtime, how), runtime, **options)
    assert isinstance(model.blocks[2], FSDPModule) == (wrapper == "fsdp")
    optimizer = torch.optim.SGD(overlap.param_groups(model), lr=1e-3)
    for step in range(2):
        optimizer.zero_grad()
        parts = batch(runtime, step).chunk(2)
        overlap.forward_backward(model, lambda x: model(x).square().mean(), parts[: 2 * step])
        model(batch(runtime, step)).square().mean().backward()
        optimizer.step()
    return gradients(model)


@pytest.mark.parametrize("how", ["module", "weight", "between blocks"])
def test_fully_shard_with_a_shared_embedding(pools, how):
    for result in pools(2, "cpu").run(sharded, how):
        torch.testing.assert_close(result, sharded(how, wrapper="none"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("ep_size", [1, 2, 4])
@pytest.mark.quick(ep_size=4)
def test_fully_shard_reshards_to_a_smaller_group(pools, ep_size):
    for result in pools(4, "cpu").run(sharded, None, ep_size, reshard_after_forward=2):
        torch.testing.assert_close(result, sharded(None, wrapper="none"), rtol=1e-3, atol=1e-4)


def refuses_three():
    with pytest.raises(ConfigError, match="reshard_after_forward is 3, which does not divide 2"):
        make(shared_runtime(device="cpu"), "fsdp", reshard_after_forward=3)


def test_a_group_size_that_does_not_fit_is_named(pools):
    pools(2, "cpu").run(refuses_three)


def keys(frozen=False):
    runtime = shared_runtime(device="cpu", ep_size=1)
    inner = make(runtime, "none").requires_grad_(not frozen)
    model = overlap.replicate(inner, runtime)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    state = get_model_state_dict(model)
    assert list(state) == list(inner.state_dict())
    assert set_model_state_dict(model, state) == ([], [])
    return list(model.state_dict()), list(copy.deepcopy(model).state_dict())


def test_keys_are_the_same_on_any_number_of_ranks(pools):
    assert keys() == pools(2, "cpu").run(keys)[0] == pools(2, "cpu").run(keys, frozen=True)[0]


def compiled():
    runtime = shared_runtime(device="cpu", ep_size=1)
    model = overlap.replicate(Either(runtime), runtime)
    fast = torch.compile(model, backend="eager")
    with model.no_sync():
        fast(batch(runtime, 0), 0, 1).backward()
    fast(batch(runtime, 1), 0, 1).backward()
    return gradients(model)


@pytest.mark.slow
def test_a_compiled_wrapper_averages_too(pools):
    for result in pools(2, "cpu").run(compiled):
        assert_close(result, compiled())
