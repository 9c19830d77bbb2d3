"""Checked rounds over each link, and a checked layer."""

import statistics
import time
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from overlap.config import Config
from overlap.errors import OverlapError
from overlap.experiments import reference
from overlap.experiments.doctor.finding import Finding, Level, name_ranks
from overlap.experts import Weights
from overlap.moe import MoE
from overlap.runtime import Runtime
from overlap.runtime.sharding import local

_HIDDEN, _ROUNDS = 2048, 3
_TOKENS = {"cuda": 16384, "cpu": 256}
#: The worst row of a bf16 layer is within this; a misrouted token is off by 0.3 or more.
_TOLERANCE = 0.05
#: Our kernels must be this much faster than NCCL to be advised.
_MARGIN = 1.05


def _partners(runtime: Runtime, link: str) -> list[int]:
    """The ranks, numbered within the expert group, that this one reaches by `link` alone."""
    if mirror := runtime.config.mirror:
        each = mirror // runtime.config.mirrored_nodes
        return list(range(1, each) if link == "node" else range(each, mirror, each))
    members, me = runtime.transport.members, runtime.rank
    nodes = runtime.engine.topology.by_node(members)
    home = next(node for node in nodes if me in node)
    ranks = home if link == "node" else [node[home.index(me) % len(node)] for node in nodes]
    return [members.index(rank) for rank in ranks if rank != me]


def _round(runtime: Runtime, x: Tensor, ids: Tensor) -> tuple[Tensor, float]:
    """Every rank has one expert, which adds the rank's number. Gives the sums and the seconds."""
    runtime.check()
    runtime.engine.group.gather(None, "start a round")
    start, weights = time.perf_counter(), torch.ones_like(ids, dtype=torch.float32)
    got = runtime.dispatch(x, ids, weights, runtime.transport.ranks)
    sums = runtime.combine(got.x + runtime.ep_rank, got)
    runtime.check()
    return sums, time.perf_counter() - start


@torch.no_grad()
def links(runtime: Runtime) -> Iterator[Finding]:
    """Send tokens over each link in turn, and back. They are whole numbers, so sums are exact."""
    device, tokens = runtime.device, _TOKENS[runtime.device.type]
    for link in ("node", "network"):
        partners = _partners(runtime, link)
        if not any(runtime.engine.group.gather(partners, "find its partners")):
            continue
        choices = torch.tensor(partners or [runtime.ep_rank], device=device)
        ids = choices[torch.arange(tokens, device=device) % len(choices), None]
        added = 0 if runtime.config.mirror else ids
        exact, rates = True, []
        for _ in range(1 + _ROUNDS):
            x = torch.randint(2**20, (tokens, _HIDDEN), device=device).float()
            before = runtime.counters.bytes_sent[link]
            sums, seconds = _round(runtime, x, ids)
            exact &= torch.equal(sums, x + added)
            rates.append((runtime.counters.bytes_sent[link] - before) / seconds / 1e9)
        results = runtime.engine.group.gather(
            (exact, statistics.median(rates[1:])), "compare results"
        )

        topic = f"{link} link"
        if runtime.config.mirror:
            topic = "mirrored link" if link == "node" else "mirrored network"
        if wrong := [rank for rank, (exact, _) in enumerate(results) if not exact]:
            advice = "Train with another runtime.transport or on other nodes, and report this"
            yield Finding(topic, f"corrupt rows on {name_ranks(wrong)}", Level.PROBLEM, advice)
            continue
        rate_of = {rank: rate for rank, (_, rate) in enumerate(results) if rate}
        text = f"exact; a rank sends {statistics.median(rate_of.values()):.3g} GB/s"
        if len(results) > 1:
            slowest = min(rate_of, key=rate_of.__getitem__)
            text += f", and rank {slowest}, the slowest, {rate_of[slowest]:.3g}"
        yield Finding(topic, text)


def _timed_across_nodes(runtime: Runtime) -> float | None:
    """The slowest rank's seconds for tokens that go to several nodes. None if a row is wrong."""
    device, ranks, exact, seconds = runtime.device, runtime.transport.ranks, True, []
    for _ in range(1 + _ROUNDS):
        x = torch.randint(2**20, (_TOKENS[device.type] // 4, _HIDDEN), device=device).float()
        ids = torch.rand(len(x), ranks, device=device).topk(min(4, ranks)).indices
        sums, taken = _round(runtime, x, ids)
        exact &= torch.equal(sums, ids.shape[1] * x + ids.sum(1, keepdim=True))
        seconds.append(taken)
    results = runtime.engine.group.gather((exact, statistics.median(seconds[1:])), "compare times")
    return max(taken for _, taken in results) if all(exact for exact, _ in results) else None


@torch.no_grad()
def networks(runtime: Runtime) -> Finding:
    """Try both drivers of the hop between nodes, and say which to set."""
    config, topic, seconds = runtime.config, "network", dict[str, float | None]()
    chosen, other = ("kernels", "nccl") if config.puts_by_kernels else ("nccl", "kernels")
    seconds[chosen] = _timed_across_nodes(runtime)
    plain = {"mover": "auto", "capacity_factor": None, "spare_experts": 0}
    if not runtime.engine.topology.has_two_hops:
        plain["transport"] = "auto"
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Runtime(**config.keywords(network=other, **plain)) as second,
        ):
            seconds[other] = _timed_across_nodes(second)
    except OverlapError as error:
        return Finding(topic, f"network: {other} cannot run here: {error}", Level.NOTE)

    nccl, kernels = seconds["nccl"], seconds["kernels"]
    if nccl is None or kernels is None:
        wrong = " and ".join(name for name, taken in seconds.items() if taken is None)
        level = Level.PROBLEM if seconds[chosen] is None else Level.NOTE
        return Finding(topic, f"corrupt rows by {wrong}", level, "Do not set it, and report this")
    if runtime.device.type != "cuda":
        return Finding(topic, "both are exact; on CPU ranks kernels is a reference, and not timed")
    better = "kernels" if kernels * _MARGIN < nccl else "nccl"
    times = f"{nccl * 1e3:.3g} ms by nccl and {kernels * 1e3:.3g} ms by kernels"
    return Finding(topic, f"both are exact; a round takes {times}, so set network: {better}")


def layer(config: Config, runtime: Runtime) -> Finding:
    """Forward and backward through a small layer whose every rank has the same two experts."""
    device, hidden, ranks = runtime.device, 256, runtime.transport.ranks
    dtype, top_k = config.model.torch_dtype(device), 2
    torch.manual_seed(0)
    moe = MoE(hidden, hidden, 2 * ranks, top_k, runtime, dtype=dtype)
    held = [local(parameter).detach() for parameter in moe.experts.parameters()]
    random = torch.Generator().manual_seed(0)
    for part in held:
        part.copy_(torch.randn(part.shape, generator=random) / hidden**0.5)

    random.manual_seed(1 + runtime.rank)
    x, grad = torch.randn(2, 300, hidden, generator=random).to(device, dtype)
    ids = torch.randint(2 * ranks, (len(x), top_k), generator=random).to(device)
    weights = torch.full(ids.shape, 0.5, device=device)
    x.requires_grad_()
    outputs = (
        moe.experts(x, ids, weights),
        reference.experts(x.float(), ids % 2, weights, Weights(held[0].float(), held[1].float())),
    )
    got, want = ((y.detach(), *torch.autograd.grad(y, x, grad.to(y.dtype))) for y in outputs)
    runtime.check()
    error = max(map(reference.worst_row, got, want))
    if error < _TOLERANCE:
        return Finding("layer", f"matches the reference; experts: {moe.experts.path}")
    advice = "Train with runtime.kernels=torch, and report this"
    return Finding("layer", f"a row is off by {error:.2g}", Level.PROBLEM, advice)
