"""Whatever a state dict carries comes back the same, or is an error that names it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

import overlap
from overlap.errors import CheckpointError, InputError
from overlap.runtime.sharding import local
from tests.disk import contents
from tests.integrations.checkpoint.common import filled, values
from tests.integrations.models import batch, weights
from tests.ranks import shared_runtime


def described(state):
    def describe(tensor):
        return type(tensor), type(local(tensor)), tensor.dtype, local(tensor).tolist()

    return tree_map_only(torch.Tensor, describe, state)


def test_groups_that_differed_cannot_become_one(tmp_path):
    layer = filled(1)
    experts, router = list(layer.experts.parameters()), list(layer.router.parameters())
    groups = [{"params": experts, "weight_decay": 0.5}, {"params": router, "weight_decay": 0}]
    overlap.save_checkpoint(tmp_path, layer, torch.optim.AdamW(groups))
    other = filled(2)
    with pytest.raises(CheckpointError, match=r"weight_decay=0 for router\.weight and .*=0\.5"):
        overlap.load_checkpoint(tmp_path, other, torch.optim.AdamW(other.parameters()))
    assert values(other) == [2]
    each = torch.optim.AdamW([{"params": [parameter]} for parameter in other.parameters()])
    overlap.load_checkpoint(tmp_path, other, each)
    assert [group["weight_decay"] for group in each.param_groups] == [0, 0.5, 0.5]


def resumes_exactly(folder, build, **options):
    runtime, results = shared_runtime(device="cpu"), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(16, 16), overlap.MoE(16, 8, 4, 2, runtime))
        model = overlap.replicate(model, runtime)
        optimizers = build(model)
        for step in range(2 * seed, 3):
            if step == 2 and seed:
                overlap.load_checkpoint(folder, model, optimizers)
            elif step == 2:
                overlap.save_checkpoint(folder, model, optimizers, **options)
            model(batch(runtime, step)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def two_kinds(model):
    dense, experts = overlap.param_groups(model)
    return [torch.optim.AdamW([dense]), torch.optim.SGD([experts], 0.1, momentum=0.9)]


def twice_the_same(model):
    return [torch.optim.SGD(overlap.param_groups(model), 0.1, momentum=m) for m in (0.9, 0.5)]


def zero(model):
    dense, experts = overlap.param_groups(model)
    sharded = ZeroRedundancyOptimizer(dense["params"], torch.optim.AdamW, lr=0.01)
    return [sharded, torch.optim.AdamW([experts])]


@pytest.mark.parametrize("build", [two_kinds, twice_the_same, zero])
def test_several_optimizers(pools, tmp_path, build):
    pools(2, "cpu").run(resumes_exactly, tmp_path, build)


def test_training_goes_on_while_the_optimizers_are_written(pools, tmp_path):
    pools(2, "cpu").run(resumes_exactly, tmp_path, two_kinds, background=True)


def test_an_optimizer_that_is_left_out_or_is_none(tmp_path):
    layer = filled(1)
    both = [torch.optim.SGD(part.parameters()) for part in (layer.experts, layer.router)]
    overlap.save_checkpoint(tmp_path, layer, both)
    with pytest.warns(UserWarning, match=r"1 parameter.* left out: router\.weight"):
        overlap.load_checkpoint(tmp_path, layer, both[0])
    with pytest.raises(InputError, match="a list of them, not dict"):
        overlap.save_checkpoint(tmp_path, layer, {"step": 1})


class Coded(torch.Tensor):
    """Stands for a quantised state, such as torchao's."""


class Odd(torch.optim.SGD):
    """Holds each kind of state that an optimizer may."""

    def __init__(self, model, fill):
        super().__init__([*overlap.param_groups(model), {"params": [], "lr": fill}], lr=0.1)
        self.total = fill

    def fill(self, parameter, kind):
        mine = torch.rand_like(local(parameter)) + (dist.get_rank() if dist.is_initialized() else 0)

        def spread(tensor):
            if not isinstance(parameter, DTensor):
                return tensor
            return DTensor.from_local(tensor, parameter.device_mesh, parameter.placements)

        self.state["steps"] = {"taken": 7}
        self.state[parameter] = {
            "subclass": lambda: {"m": spread(mine.as_subclass(Coded))},
            "nested": lambda: {"history": [spread(mine), spread(2 * mine)], "count": 2},
            "local": lambda: {"rows": mine.sum(0)},
            "scalar": lambda: {"norm": mine.norm()},
            "keys": lambda: {0: spread(mine), "a/b": None},
        }[kind]()

    def state_dict(self):
        return {**super().state_dict(), "total": self.total}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.total = state["total"]


def odd_state(folder, kind):
    layer = filled(1, hidden=8)
    saved, loaded = Odd(layer, 3), Odd(layer, 4)
    saved.fill(layer.experts.down_proj, kind)
    with torch.serialization.safe_globals([Coded]):
        overlap.save_checkpoint(folder, layer, saved)
        overlap.load_checkpoint(folder, layer, loaded)
    assert described(loaded.state_dict()) == described(saved.state_dict())


@pytest.mark.parametrize("kind", ["subclass", "nested", "local", "scalar", "keys"])
def test_odd_state_comes_back_to_its_rank(pools, tmp_path, kind):
    odd_state(tmp_path, kind)
    pools(2, "cpu").run(odd_state, tmp_path, kind)
    layer = filled(2, hidden=8)
    unfit = pytest.raises(CheckpointError, match=r"state/experts\.down_proj/.* cannot be divided")
    with torch.serialization.safe_globals([Coded]), unfit:
        overlap.load_checkpoint(tmp_path, layer, Odd(layer, 4))
    assert values(layer) == [2]


class Remembers(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def get_extra_state(self):
        return self.memory

    def set_extra_state(self, memory):
        self.memory = memory


@pytest.mark.parametrize("memory", [{"seen": [1, (2, "x")], 3: torch.ones(2)}, torch.arange(5), {}])
def test_extra_state(tmp_path, memory):
    overlap.save_checkpoint(tmp_path, Remembers(memory))
    for before in (None, {"other": 1}, torch.zeros(1)):
        overlap.load_checkpoint(tmp_path, model := Remembers(before))
        assert described(model.memory) == described(memory)


class Unlisted:
    pass


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    overlap.save_checkpoint(tmp_path, Remembers(1))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"_extra_state holds .*Unlisted.*add_safe_globals"):
        overlap.save_checkpoint(tmp_path, Remembers(Unlisted()))
    assert contents(tmp_path) == before
    with torch.serialization.safe_globals([Unlisted]):
        overlap.save_checkpoint(tmp_path, Remembers(Unlisted()))
        overlap.load_checkpoint(tmp_path, model := Remembers(None))
    assert isinstance(model.memory, Unlisted)


def own_statistics(folder):
    model = nn.Sequential(nn.BatchNorm1d(2), Remembers(dist.get_rank()))
    model[0].running_mean.fill_(5 + dist.get_rank())
    before = copy.deepcopy(model.state_dict())
    overlap.save_checkpoint(folder, model)
    overlap.load_checkpoint(folder, model := nn.Sequential(nn.BatchNorm1d(2), Remembers(None)))
    assert described(model.state_dict()) == described(before)


def test_buffers_that_differ_between_ranks(pools, tmp_path):
    pools(2, "cpu").run(own_statistics, tmp_path)
    model = nn.Sequential(nn.BatchNorm1d(2), Remembers(None))
    with pytest.warns(UserWarning, match=r"0\.running_mean.* differed between the ranks"):
        overlap.load_checkpoint(tmp_path, model)
    assert (model[0].running_mean.tolist(), model[1].memory) == ([5, 5], 0)


def test_a_slash_in_a_name(tmp_path):
    model = nn.ModuleDict({"a/b": nn.Linear(2, 2)})
    saved, loaded = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model["a/b"](torch.ones(2)).sum().backward()
    saved.step()
    overlap.save_checkpoint(tmp_path, model, saved)
    overlap.load_checkpoint(tmp_path, model, loaded)
    assert described(loaded.state_dict()) == described(saved.state_dict())


def test_a_model_without_memory_is_refused(tmp_path):
    overlap.save_checkpoint(tmp_path, nn.Linear(2, 2))
    for call in (overlap.load_checkpoint, overlap.save_checkpoint):
        with pytest.raises(CheckpointError, match="model/weight is on the meta device"):
            call(tmp_path, nn.Linear(2, 2, device="meta"))
