"""A small model with every kind of parameter, and its values whatever the ranks and the wrapper."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import overlap
from overlap.integrations.wrapped import unwrap

WRAPPERS = {"ddp": overlap.replicate, "fsdp": overlap.fully_shard, "none": lambda model, _: model}


class OwnExperts(nn.Module):
    """A user's experts, written for one process."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 16, 16) / 4)

    def forward(self, got):
        chosen = self.weight[got.topk_ids.clamp(min=0)]
        return torch.einsum("rh,rkho,rk->ro", got.x, chosen, got.topk_weights)


class Block(nn.Module):
    def __init__(self, runtime, **options):
        super().__init__()
        self.runtime = runtime
        self.dense = nn.Linear(16, 16)
        self.moe = overlap.MoE(16, 8, 4, 2, runtime, shared_experts=1, bias_step=0.01, **options)
        self.own = runtime.shard_experts(OwnExperts())

    def forward(self, x):
        x = x + self.moe(self.dense(x))
        weights, ids = x[:, :4].softmax(1).topk(2)
        got = self.runtime.dispatch(x, ids, weights, num_experts=4)
        return x + self.runtime.combine(self.own(got), got)


def make(runtime, wrapper, seed=0, **options):
    torch.manual_seed(seed)
    model = nn.Sequential(Block(runtime), Block(runtime)).to(runtime.device)
    return WRAPPERS[wrapper](model, runtime, **options)


def batch(runtime, step):
    """This rank's share of a global batch."""
    whole = torch.randn(24, 16, generator=torch.Generator().manual_seed(step))
    return whole.chunk(runtime.world_size)[runtime.rank].to(runtime.device)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()


def gradients(model):
    return {n: whole(p.grad) for n, p in unwrap(model).named_parameters() if p.grad is not None}


def weights(model):
    return {name: whole(value) for name, value in unwrap(model).state_dict().items()}
