import copy

import pytest
import torch
from torch import nn

import overlap
from overlap.moe.layer import local
from tests.cases import own_part
from tests.ranks import shared_runtime


def gradients(device):
    """Two accumulated steps on this rank's share of one global batch."""
    runtime = shared_runtime(device=device)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), overlap.MoE(16, 8, 4, 2, runtime)).to(runtime.device)
    before = copy.deepcopy(model[1].experts.down_proj)
    wrapped = overlap.replicate(model, runtime)
    assert torch.equal(local(before), local(wrapped.module[1].experts.down_proj))
    first, second = (
        torch.randn(2, 12, 16).to(runtime.device).chunk(runtime.world_size, 1)[runtime.rank]
    )
    with wrapped.no_sync():
        wrapped(first).square().mean().backward()
    wrapped(second).square().mean().backward()
    grads = {name: local(p.grad).cpu().clone() for name, p in model.named_parameters()}
    torch.optim.AdamW(overlap.param_groups(wrapped), foreach=True).step()
    return grads


@pytest.mark.parametrize("size", [2, 4])
def test_raw_gradients_are_those_of_the_mean_loss(pools, device, size):
    alone = gradients(device)
    for rank, grads in enumerate(pools(size, device).run(gradients, device)):
        place = type("Place", (), {"rank": rank, "world_size": size})
        torch.testing.assert_close(grads, {n: own_part(n, g, place) for n, g in alone.items()})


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
