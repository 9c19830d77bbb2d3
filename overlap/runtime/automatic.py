"""What `auto` comes to, for the budget and for each call.

A call's chunks and copies decide the order of its sums. So they follow from the kind of
link, and never from a timing: only the budget does, which changes no bits.
"""

import warnings
from typing import NamedTuple

from overlap.a2a import Transport
from overlap.config import RuntimeConfig
from overlap.cuda import Cache, driver, rounded_up
from overlap.distributed import Topology
from overlap.schedulers import costs
from overlap.sm_partition import Lanes, Partition, nccl_blocks


class Choice(NamedTuple):
    """How a call runs."""

    shares: costs.Shares = costs.WHOLE
    #: Whether it runs as `serial` does, unless it is paired.
    alone: bool = False


_ONE_CHUNK, _ALONE = Choice(), Choice(alone=True)


def _spans_nodes(transport: Transport) -> bool:
    return bool(set(transport.health.peers) & set(transport.health.elsewhere))


def _inside_a_node(config: RuntimeConfig, transport: Transport) -> costs.Link:
    direct = costs.OWN_MEMORY if config.mirror else costs.NVLINK
    link = costs.PCIE if transport.link and transport.link.pcie else direct
    return link._replace(rate=min(link.rate, (config.link_gb_s or link.rate) * 1e9))


def _between_nodes(
    config: RuntimeConfig, topology: Topology, transport: Transport
) -> costs.Link | None:
    """Both kinds of `network` get the same, and so the same chunks."""
    if not topology.spans_nodes and config.mirrored_nodes <= 1:
        return None
    if (each := transport.last_hop.ranks) in (1, transport.ranks):
        return costs.NETWORK
    onward = _inside_a_node(config, transport).rate
    return costs.NETWORK._replace(nodes=transport.ranks // each, onward_rate=onward)


def _measured(transport: Transport) -> costs.Link | None:
    link = transport.link
    if link is None or link.rates is None or link.gb_s is None:
        return None
    return costs.Link(link.gb_s * 1e9, link.rates.sm * 1e9)


def warn_of_a_small_budget(transport: Transport, lanes: Lanes) -> None:
    """NCCL gets a power of two of the SMs that the hop between nodes has."""
    sms, link = lanes.between_nodes.sms, costs.NETWORK
    if not sms or not _spans_nodes(transport) or transport.health.rank:
        return
    if (blocks := nccl_blocks(sms)) < link.full_sms:
        warnings.warn(
            f"comm_sms leaves NCCL {blocks} SM{'s' * (blocks > 1)}, for about "
            f"{blocks * link.sm / 1e9:.0f} GB/s between nodes. A 400 Gb/s port needs comm_sms of "
            f"{link.full_sms * (2 if lanes.network else 1)} or more",
            stacklevel=2,
        )


class Automatic:
    """A choice follows from sizes that the ranks have agreed, so all make the same, every time."""

    def __init__(
        self,
        config: RuntimeConfig,
        transport: Transport,
        topology: Topology,
        partition: Partition,
        overlaps: bool,
    ) -> None:
        self._config, self._partition, self._overlaps = config, partition, overlaps
        self._inside = _inside_a_node(config, transport)
        #: The same in all expert groups, since their pairs have to take the same turns.
        self._link = _between_nodes(config, topology, transport) or self._inside
        self._timed = _measured(transport) or self._link
        counts = costs.EVEN_CHUNKS if transport.counts_by_collective else costs.CHUNKS
        self._counts = counts if config.chunks == "auto" else (config.chunks,)
        self.most_chunks = self._counts[-1] if overlaps else 1
        #: NCCL's share is fixed when it starts.
        self._budget_open = config.comm_sms == "auto" and transport.name in ("peer", "host")
        self._budget: int | None = None
        link = transport.link
        if self._budget_open and link and link.mover == "copy_engines" and not link.slowed_to:
            # Packing and summing take less from the other kernels than reserved SMs would.
            self._budget_open, self._budget = False, 0
        self._choices = Cache[tuple[Choice, int]]()
        #: What the last call got, or would have if it had not run alone.
        self.overlapped_chunks = 1
        #: Set for a whole step of paired micro-batches, so that a recomputation is cut as its call.
        self.in_pairs = False

    def divide(self) -> None:
        """Give the partition the budget, if it is settled."""
        if self._budget is not None:
            with driver.context(self._partition.lanes.compute.device):
                self._partition.divide(self._budget)

    def choose(self, layer: costs.Layer | None, tokens: int) -> Choice:
        """For the `tokens` of the rank that has most. A layer's first call settles the budget."""
        if layer is None or not self._overlaps:
            return _ONE_CHUNK if self._overlaps else _ALONE
        if self._budget_open:
            self._budget_open, most = False, self._partition.sms // 4
            self._budget = costs.best_budget(layer, self._timed, tokens, self._counts, most)
            self.divide()
        call = (layer, tokens, self.in_pairs)
        choice, self.overlapped_chunks = self._choices.get(call, self._choose, *call)
        return choice

    def _choose(self, layer: costs.Layer, tokens: int, in_pairs: bool) -> tuple[Choice, int]:
        tokens = rounded_up(tokens, 3)
        in_pairs &= self._config.chunks == "auto"  # a given number gives a plain loop's bits
        shares = costs.best_shares(layer, self._link, tokens, self._counts, in_pairs)
        may_run_alone = self._config.chunks == self._config.comm_sms == "auto"
        alone = may_run_alone and not costs.overlap_pays(layer, self._link, tokens, shares)
        return _ALONE if alone else Choice(shares), len(shares)

    def least_picks_of_a_copy(self) -> int:
        """With fewer, a spare expert does not pay. On a CPU every copy counts as paying."""
        on_gpu = self._partition.lanes.compute.device.type == "cuda"
        return costs.least_picks_of_a_copy(self._inside) if on_gpu else 1

    def one_turn(self, layer: costs.Layer | None) -> bool:
        """Which order its paired passes take: see `schedulers.pair`."""
        return layer is not None and costs.one_turn(layer, self._link)
