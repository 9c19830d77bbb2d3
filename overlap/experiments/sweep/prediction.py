"""A layer's traffic on a cluster that is only described. It counts rows, and times nothing."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from overlap import fp8
from overlap.a2a import Format, buffers
from overlap.config import Config
from overlap.experiments import routing
from overlap.schedulers import costs

#: Larger groups are sampled, with at least this many tokens for each rank.
_SAMPLE, _LEAST_EACH = 2**16, 256


@dataclass(frozen=True)
class Prediction:
    """For one pass of one layer. Bytes are those that the busiest rank sends or receives.

    With FP8 they are the mean of a dispatch and a combine, and the buffers an upper bound.
    """

    ep_size: int
    node_bytes: float
    network_bytes: float
    #: The slower of the two links, since they work at once.
    transfer_ms: float
    #: The busiest rank's picks over the mean.
    busiest: float
    buffer_bytes: int


def buffer_bytes(row: Format, received: int, relayed: int, leaving: int, paired: bool) -> int:
    """The formula in docs/cluster.md."""
    each_copy = buffers.buffer_bytes(received * row.bytes) + relayed * row.bytes
    return (2 + paired) * each_copy + (1 + paired) * 2 * leaving * row.bytes


def _rows(owners: Tensor, count: int) -> Tensor:
    """[ranks, count]: how many of each rank's tokens go to each owner, from [ranks, tokens, k]."""
    goes = torch.zeros(*owners.shape[:2], count, dtype=torch.bool).scatter_(2, owners, True)
    return goes.sum(1).double()


def _busiest(rows: Tensor) -> float:
    """Of [groups, source, target] rows, the most that one member sends or receives."""
    remote = rows * (1 - torch.eye(rows.shape[1]))
    return float(torch.maximum(remote.sum(1), remote.sum(2)).max())


def _predict(config: Config, size: int) -> Prediction:
    model, cluster, tokens = config.model, config.cluster, config.bench.tokens
    each, sample = min(size, cluster.gpus_per_node), min(tokens, max(_LEAST_EACH, _SAMPLE // size))
    nodes, scale, random = size // each, tokens / sample, torch.Generator().manual_seed(0)
    picks = torch.stack([routing.picks(config, sample, random, rank) for rank in range(size)])
    owners = picks // (model.num_experts // size)

    to_ranks = _rows(owners, size).view(nodes, each, nodes, each) * scale
    inner = to_ranks.sum(0).transpose(0, 1)  # [node, relay, target]
    outer = _rows(owners // each, nodes).view(nodes, each, nodes).transpose(0, 1) * scale
    row = Format(
        model.torch_dtype(torch.device("cuda")), model.hidden_size, model.top_k, True, True
    )
    moved = float(row.bytes)
    if config.runtime.packs_rows(model.expert_dtype == "fp8"):
        packed = row._replace(dtype=fp8.PACKED, hidden=fp8.packed_width(row.hidden))
        moved = (moved + packed.bytes) / 2
    node, network = _busiest(inner) * moved, _busiest(outer) * moved

    loads = owners.flatten().bincount(minlength=size).double()
    relayed = int(outer.sum(1).max()) * (nodes > 1)
    chunks = costs.EVEN_CHUNKS[-1] if config.runtime.chunks == "auto" else config.runtime.chunks
    leaving = int(_busiest(outer)) // chunks
    to_self = nodes > 1 and each > 1  # with two hops
    received = int((inner if to_self else inner * (1 - torch.eye(each))).sum(1).max())
    return Prediction(
        size,
        node,
        network,
        max(node / cluster.node_rate, network / cluster.network_rate) / 1e6,
        float(loads.max() / loads.mean()),
        buffer_bytes(row, received, relayed, leaving, config.runtime.schedule == "paired"),
    )


def predict(config: Config) -> Iterator[Prediction]:
    """For each `ep_size` that fills a node evenly, or takes whole nodes."""
    each = config.cluster.gpus_per_node
    ranks = (config.cluster.nodes or 0) * each
    for size in range(2, min(ranks, config.model.num_experts) + 1):
        fits = each % size == 0 or size % each == 0
        if fits and ranks % size == 0 and config.model.num_experts % size == 0:
            yield _predict(config, size)
