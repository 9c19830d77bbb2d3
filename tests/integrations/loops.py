"""A small model with dropout, and its comparison under `forward_backward` and the plain loop."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import overlap
from tests.integrations.models import WRAPPERS, gradients
from tests.ranks import shared_runtime

SIZES = (9, 1, 30, 4, 17, 2, 12, 6)


class Block(nn.Module):
    def __init__(self, runtime, reentrant):
        super().__init__()
        self.dense, self.dropout, self.reentrant = nn.Linear(16, 16), nn.Dropout(0.2), reentrant
        self.moe = overlap.MoE(16, 8, 4, 2, runtime, shared_experts=1, bias_step=0.01)

    def body(self, x):
        return x + self.dropout(self.moe(self.dropout(self.dense(x))))

    def forward(self, x):
        if self.reentrant is None:
            return self.body(x)
        if self.reentrant == "selective":
            saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
            return checkpoint(self.body, x, use_reentrant=False, context_fn=saved)
        return checkpoint(self.body, x, use_reentrant=self.reentrant)


def make(runtime, reentrant=None, layers=3):
    torch.manual_seed(0)
    blocks = (Block(runtime, reentrant) for _ in range(layers))
    return nn.Sequential(nn.Linear(16, 16), *blocks).to(runtime.device)


def batches(runtime, sizes):
    random = torch.Generator().manual_seed(runtime.rank)
    return [torch.randn(n + runtime.rank, 16, generator=random).to(runtime.device) for n in sizes]


def plain_loop(model, loss_fn, microbatches):
    losses = []
    for batch in microbatches:
        losses.append(loss_fn(batch))
        losses[-1].backward()
    return [loss.detach() for loss in losses]


def both_ways(build, loss_of, microbatches, exact=False, **options):
    """Two steps. Compares the losses, raw gradients, routers' loads and the next random number."""
    results = []
    for run in (plain_loop, lambda *all: overlap.forward_backward(*all, **options)):
        model, seen = build(), []
        optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.1)
        torch.manual_seed(1)
        for _ in range(2):
            losses = run(model, lambda batch, m=model: loss_of(m, batch), iter(microbatches))
            loads = [m.router.load for m in model.modules() if isinstance(m, overlap.MoE)]
            seen += [losses, gradients(model), loads, torch.rand(1, device=losses[0].device)]
            optimizer.step()
            optimizer.zero_grad()
        results.append(seen)
    torch.testing.assert_close(*results, rtol=0 if exact else 1e-3, atol=0 if exact else 1e-5)


def square(model, batch):
    return model(batch).square().mean()


def like_the_loop(settings, sizes, wrapper="none", reentrant=None, **options):
    runtime = shared_runtime(**settings)
    exact = wrapper == "none" and runtime.device.type == "cpu"

    def build():
        return WRAPPERS[wrapper](make(runtime, reentrant), runtime)

    both_ways(build, square, batches(runtime, sizes), exact, **options)
