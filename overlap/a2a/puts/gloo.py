"""The reference of the puts, for ranks on a CPU."""

from collections import Counter

import torch

from overlap.a2a.faults import Fault, Problem
from overlap.a2a.network import Network
from overlap.a2a.puts.port import Port, Put, Tag
from overlap.a2a.rows import Rows
from overlap.cuda import Stream
from overlap.distributed import Group


class GlooPort(Port):
    """A put is an all-to-all, so the other nodes' have come when it returns."""

    name = "a reference of our kernels' puts, over gloo,"

    def __init__(self, rail: Group, network: Network) -> None:
        super().__init__(torch.device("cpu"), rail.health, rail.members, rail.rank)
        self._network, self._signals = network, Counter[int]()

    def put(self, stream: Stream, signal: int, put: Put, exchange: object) -> None:
        nodes, swap = len(self.members), self._network.swap
        with self._network.communicating(exchange, stream.resolved()):
            sent = torch.full((nodes,), put.slot_rows) if put.rows is None else put.rows.long()
            sent[self.node], received = 0, torch.empty_like(sent)
            swap(Rows(received), Rows(sent), [1] * nodes, [1] * nodes)
            for run in put.runs:
                leaving = zip(put.slots.leaving, sent.tolist(), strict=True)
                arriving = zip(put.slots.arriving, received.tolist(), strict=True)
                sources = [put.part(run.source, run, *one) for one in leaving]
                targets = [put.part(run.target, run, *one) for one in arriving]
                sizes = [len(target) for target in targets]
                came = torch.empty(sum(sizes), dtype=torch.uint8)
                swap(Rows(came), Rows(torch.cat(sources)), list(map(len, sources)), sizes)
                for target, part in zip(targets, came.split(sizes), strict=True):
                    target.copy_(part)
        self._signals[signal] += 1

    def wait(self, stream: Stream, signal: int, tag: Tag | None = None) -> None:
        assert self._signals[signal] > 0, "a wait must follow this rank's own put"
        self._signals[signal] -= 1
        for node in self.others:
            if tag and int(tag.slots[node, 0]) != tag.value:
                fault = Fault(Problem.OUT_OF_STEP, tag.layer, self.node, node, 0)
                self.health.fail(fault.describe(self.members))
        self.health.raise_if_failed()
