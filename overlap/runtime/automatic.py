"""What `auto` comes to, for the budget and for each call."""

from typing import NamedTuple

from overlap.a2a import Transport
from overlap.config import RuntimeConfig
from overlap.schedulers import costs
from overlap.sm_partition import Partition, usual_sms


class Choice(NamedTuple):
    """How one rank would run a call."""

    chunks: int = 1
    #: If ranks may choose differently, the most that one can. The call gets the most of any.
    most_chunks: int | None = None
    #: Whether it runs as `serial` does, unless it is paired.
    alone: bool = False


def _link(config: RuntimeConfig, transport: Transport) -> costs.Link:
    if set(transport.health.peers) & set(transport.health.elsewhere):
        return costs.NETWORK
    direct = costs.OWN_MEMORY if config.mirror else costs.PEERS
    link = costs.HOST if transport.staged else direct
    return link._replace(rate=min(link.rate, (config.link_gb_s or link.rate) * 1e9))


class Automatic:
    """A choice follows from the call's sizes alone, so a recomputed call makes the same."""

    def __init__(self, config: RuntimeConfig, transport: Transport, partition: Partition) -> None:
        self._config, self._partition = config, partition
        self._link = _link(config, transport)
        #: NCCL's share is fixed when it starts.
        self._budget_open = config.comm_sms == "auto" and transport.name in ("peer", "host")
        #: What the last call got, or would have if it had not run alone.
        self.overlapped_chunks = 1

    def choose(self, layer: costs.Layer, tokens: int) -> Choice:
        """The first call also settles the budget."""
        config, partition, link = self._config, self._partition, self._link
        chunks = None if config.chunks == "auto" else config.chunks
        if self._budget_open:
            self._budget_open = False
            partition.divide(costs.best_budget(layer, link, tokens, chunks, partition.sms // 4))
        sms = partition.asked_sms or usual_sms(partition.sms)
        self.overlapped_chunks = chunks or costs.best_chunks(layer, link, tokens, sms)
        if chunks:
            return Choice(chunks)
        if config.comm_sms == "auto" and not costs.overlap_pays(layer, link, tokens, sms):
            return Choice(1, costs.CHUNKS[-1], alone=True)
        return Choice(self.overlapped_chunks, costs.CHUNKS[-1])
