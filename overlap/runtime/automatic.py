"""What `auto` comes to, for the budget and for each call."""

from typing import NamedTuple

from overlap.a2a import Transport
from overlap.config import RuntimeConfig
from overlap.cuda import driver
from overlap.schedulers import costs
from overlap.sm_partition import Partition, usual_sms


class Choice(NamedTuple):
    """How a call runs."""

    chunks: int = 1
    #: Whether it runs as `serial` does, unless it is paired.
    alone: bool = False


_ONE_CHUNK, _ALONE = Choice(), Choice(alone=True)


def _link(config: RuntimeConfig, transport: Transport) -> costs.Link:
    if set(transport.health.peers) & set(transport.health.elsewhere):
        return costs.NETWORK
    direct = costs.OWN_MEMORY if config.mirror else costs.PEERS
    link = costs.HOST if transport.staged else direct
    return link._replace(rate=min(link.rate, (config.link_gb_s or link.rate) * 1e9))


class Automatic:
    """A choice follows from sizes that the ranks have agreed, so all make the same, every time."""

    def __init__(
        self, config: RuntimeConfig, transport: Transport, partition: Partition, overlaps: bool
    ) -> None:
        self._config, self._partition, self._overlaps = config, partition, overlaps
        self._link = _link(config, transport)
        self._chunks = None if config.chunks == "auto" else config.chunks
        #: A multiple of any call's chunks.
        self.most_chunks = (self._chunks or costs.CHUNKS[-1]) if overlaps else 1
        #: NCCL's share is fixed when it starts.
        self._budget_open = config.comm_sms == "auto" and transport.name in ("peer", "host")
        self._budget: int | None = None
        #: What the last call got, or would have if it had not run alone.
        self.overlapped_chunks = 1

    def divide(self) -> None:
        """Give the partition the budget, if a call has settled one."""
        if self._budget is not None:
            with driver.context(self._partition.lanes.compute.device):
                self._partition.divide(self._budget)

    def choose(self, layer: costs.Layer | None, tokens: int) -> Choice:
        """For the `tokens` of the rank that has most. A layer's first call settles the budget."""
        if layer is None or not self._overlaps:
            return _ONE_CHUNK if self._overlaps else _ALONE
        partition, link, chunks = self._partition, self._link, self._chunks
        if self._budget_open:
            self._budget_open = False
            self._budget = costs.best_budget(layer, link, tokens, chunks, partition.sms // 4)
            self.divide()
        sms = partition.asked_sms or usual_sms(partition.sms)
        self.overlapped_chunks = chunks or costs.best_chunks(layer, link, tokens, sms)
        may_run_alone = not chunks and self._config.comm_sms == "auto"
        if may_run_alone and not costs.overlap_pays(layer, link, tokens, sms):
            return _ALONE
        return Choice(self.overlapped_chunks)
