"""Tokens that every rank can draw for every other, and what a rank must then receive."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist

from overlap import deep_ep

EXPERTS, TOP_K, HIDDEN = 12, 3, 48


def drawn(rank, tokens, device):
    """Small integers, so that sums are exact. Some picks are -1, and some tokens have none."""
    generator, count = torch.Generator().manual_seed(rank), tokens[rank % len(tokens)]
    ids = torch.rand(count, EXPERTS, generator=generator).argsort(1)[:, :TOP_K]
    ids[torch.rand(ids.shape, generator=generator) < 0.3] = -1
    x = torch.randint(-8, 9, (count, HIDDEN), generator=generator)
    parts = {
        "x": x.bfloat16(),
        "values": x.to(torch.float8_e4m3fn),
        "scales": torch.rand(3, count, generator=generator).T,
        "ids": ids,
        "weights": torch.rand(ids.shape, generator=generator),
    }
    return SimpleNamespace(**{name: part.to(device) for name, part in parts.items()})


def expected(group, tokens, device, target=None):
    """The `target`'s rows, by rank and token, with `sources` and each expert's `picks`."""
    each, target = EXPERTS // group.size(), group.rank() if target is None else target
    parts = []
    for source in range(group.size()):
        sent = drawn(source, tokens, device)
        here = (sent.ids >= 0) & (sent.ids // each == target)
        sent.ids, sent.weights = torch.where(here, sent.ids % each, -1), sent.weights * here
        sent.values = sent.values.float()
        sent.sources = torch.full_like(sent.ids[:, 0], source)
        parts.append({name: part[here.any(1)] for name, part in vars(sent).items()})
    want = SimpleNamespace(**{name: torch.cat([p[name] for p in parts]) for name in parts[0]})
    want.picks = [(want.ids == expert).sum().item() for expert in range(each)]
    return want


def ranks_of(ids, group):
    """[tokens, ranks]: whether a token goes there."""
    targets = torch.where(ids >= 0, ids // (EXPERTS // group.size()), -1)
    return (targets[:, :, None] == torch.arange(group.size(), device=ids.device)).any(1)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@contextmanager
def connected(settings, group=None):
    """`install` is left out: the ranks go on to other tests, whose libraries might look for it."""
    deep_ep.lane.use_settings({"timeout": 60, **settings})
    group = group or dist.group.WORLD
    with deep_ep.connect(group) as runtime:
        yield group, runtime
