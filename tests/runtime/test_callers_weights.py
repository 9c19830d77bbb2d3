"""`runtime.experts` and `Runtime(group=...)`, which other frameworks call."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as asynchronous

import overlap
from overlap.cuda import aligned
from overlap.errors import ConfigError, InputError
from tests.ranks import shared_runtime


def drawn(device="cpu"):
    torch.manual_seed(0)
    shapes = {
        "x": (24, 16),
        "topk_weights": (24, 2),
        "gate_up": (4, 16, 16),
        "down": (4, 16, 8),
        "gate_up_bias": (4, 16),
        "down_bias": (4, 16),
    }
    floats = {name: torch.randn(shape).div(2).to(device) for name, shape in shapes.items()}
    return floats, torch.randint(-1, 4, (24, 2)).to(device)


def by_hand(ids, x, topk_weights, gate_up, down, gate_up_bias, down_bias):
    gate, up = (torch.einsum("th,tkih->tki", x, gate_up[ids]) + gate_up_bias[ids]).chunk(2, 2)
    out = torch.einsum("tki,tkhi->tkh", F.gelu(gate) * up, down[ids]) + down_bias[ids]
    return torch.einsum("tk,tkh->th", topk_weights * (ids >= 0), out)


def compare(runtime):
    floats, ids = drawn(runtime.device)

    def part(tensor):
        return tensor.detach().chunk(runtime.ep_size)[runtime.ep_rank]

    want = by_hand(ids, **{name: t.requires_grad_() for name, t in floats.items()})
    mine = {name: part(tensor).requires_grad_() for name, tensor in floats.items()}
    got = runtime.experts(topk_ids=part(ids), activation="gelu", **mine)
    for y in (want, got):
        y.square().sum().backward()
    torch.testing.assert_close(got, part(want), rtol=1e-4, atol=1e-4)
    for name, tensor in mine.items():
        torch.testing.assert_close(tensor.grad, part(floats[name].grad), rtol=1e-4, atol=1e-4)


def on_all_ranks(device):
    compare(shared_runtime(device=device, expert_grads="sum", chunks=2))


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_results_and_gradients(pools, device, ranks):
    pools(ranks, device).run(on_all_ranks, device)


def in_groups(device):
    group, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    with overlap.Runtime(device=device, group=group, expert_grads="sum") as runtime:
        compare(runtime)
        return runtime.ep_rank, runtime.replicas.mesh.tolist()


def test_a_process_group_names_the_expert_group(pools, device):
    seats = pools(4, device).run(in_groups, device)
    assert seats == [(0, [0, 1]), (0, [0, 1]), (1, [3, 2]), (1, [3, 2])]


def uneven_groups():
    group, _ = dist.new_subgroups_by_enumeration([[0], [1, 2, 3]])
    with pytest.raises(ConfigError, match=r"of one size.*\[0\], \[1, 2, 3\]"):
        overlap.Runtime(device="cpu", group=group)
    with pytest.raises(ConfigError, match="group must be a process group"):
        overlap.Runtime(device="cpu", group=[0, 1])


def test_wrong_groups_are_named(pools):
    pools(4, "cpu").run(uneven_groups)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gate_up": torch.ones(4, 8, 16)}, r"gate_up must be \[4, 16, 16\]"),
        ({"gate_up": None}, "gate_up must be a tensor"),
        ({"down": torch.ones(16, 8)}, "down must be"),
        ({"down_bias": torch.ones(4, 16).double()}, "down_bias is torch.float64"),
        ({"x": torch.ones(24, 8)}, "x must be"),
        ({"activation": "gleu"}, "gelu"),
    ],
)
def test_wrong_arguments_are_named(change, words):
    floats, ids = drawn()
    with pytest.raises(InputError, match=words):
        shared_runtime(device="cpu").experts(topk_ids=ids, **floats | change)


def still_travelling():
    shared_runtime(device="cpu")
    summed = aligned(asynchronous.all_reduce(torch.ones(4, 16), "sum", dist.group.WORLD))
    return summed.data_ptr(), summed.sum().item()


def test_an_asynchronous_collectives_result_gets_an_address_for_the_kernels(pools):
    for address, total in pools(2, "cpu").run(still_travelling):
        assert address and total == 128
