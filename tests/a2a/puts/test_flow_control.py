"""The signals alone keep a rank from overwriting what another still needs.

The reference's puts are collectives, which keep the ranks in step. These are truly one-sided, and
no host meets another node's: as among GPUs, whose hosts run ahead of them.
"""

import random
import time
from collections import Counter, deque
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import torch

from overlap.a2a.memory import HostMemory, fence, shared_arrays
from overlap.a2a.puts import select
from overlap.a2a.puts.hop import SIGNALS, PutHop, Signal
from overlap.a2a.puts.port import Port, Window
from tests.ranks import new_runtime

CPU = torch.device("cpu")


class OneSided(Port):
    """A put lands at once; or, if it is `lazy`, its source is read only when it is waited for."""

    name = "shared memory"

    def __init__(self, rail, lazy):
        super().__init__(CPU, rail.health, rail.members, rail.rank)
        self._rail, self._lazy, self._memories = rail, lazy, []
        self._kept, (self._signals,) = shared_arrays(rail, CPU, (np.int64, (SIGNALS,)))
        self._waits, self._puts = Counter(), {signal: deque() for signal in range(SIGNALS)}
        self.pause = lambda: None

    def window(self, size):
        self._memories.append(HostMemory(self._rail, CPU, size))
        return Window(self._memories[-1].own, len(self._memories) - 1)

    def _copy(self, put, sender, leaving, receiver, landing):
        windows = self._memories[put.window.handle].tensors
        here, there = (put._replace(window=Window(windows[n])) for n in (sender, receiver))
        for run in put.runs:
            source = here.part(run.source, run, leaving, put.slot_rows)
            there.part(run.target, run, landing, put.slot_rows).copy_(source)

    def put(self, stream, signal, put, exchange):
        self.pause()
        for node in () if self._lazy else self.others:
            self._copy(put, self.node, put.slots.leaving[node], node, put.slots.table[1, node])
        self._puts[signal].append(put)
        fence()
        self._signals[self.node, signal] += 1

    def wait(self, stream, signal, tag=None):
        self._waits[signal] += 1
        while self._signals[:, signal].min() < self._waits[signal]:
            self.health.raise_if_failed()
            time.sleep(1e-4)
        self.pause()
        put = self._puts[signal].popleft()
        for node in self.others if self._lazy else ():  # of two nodes, each is the other's mirror
            theirs = (
                put.slots.leaving[node] if signal % len(Signal) == Signal.RESULTS else self.node
            )
            self._copy(put, node, theirs, self.node, put.slots.arriving[node])


def without_bare_puts():
    """A pass that only dispatches then ends without having heard of the relays."""
    put, add = PutHop._put, PutHop._sum_results
    stack = ExitStack()
    stack.enter_context(
        mock.patch.object(
            PutHop,
            "_put",
            lambda hop, this, stream, signal, chunk: (
                put(hop, this, stream, signal, chunk)
                if this.spec.back or signal is Signal.ROWS
                else None
            ),
        )
    )
    stack.enter_context(
        mock.patch.object(
            PutHop,
            "_sum_results",
            lambda hop, this, *rest: this.spec.back and add(hop, this, *rest),
        )
    )
    return stack


def wrong_passes(lazy, faulty):
    """Passes that only dispatch and that only combine follow each other in every order."""
    with (
        mock.patch.object(select, "_port", lambda _, rail, *__: OneSided(rail, lazy)),
        without_bare_puts() if faulty else ExitStack(),
        new_runtime(device="cpu", transport="peer", network="kernels", ranks_per_node=2) as runtime,
    ):
        hop, chance, wrong = runtime.transport.outer, random.Random(runtime.rank), 0
        hop._meeting._hosts = None
        torch.manual_seed(runtime.rank)
        for slow in (0, 1, None):
            delays = (
                [0.01] if slow == runtime.rank // 2 else [0] if slow is not None else [0, 0.003]
            )
            hop.port.pause = lambda delays=delays: time.sleep(chance.choice(delays))
            x, ids = torch.randint(2**16, (20, 8)).float(), torch.rand(20, 4).topk(2).indices
            got = runtime.dispatch(x, ids, torch.ones(20, 2), num_experts=4)
            rows = [(got.x * factor).requires_grad_() for factor in (1, 2, 3)]
            sums = [runtime.combine(one, got) for one in rows]
            grads = [
                torch.autograd.grad(y, one, x * factor)[0]
                for factor, y, one in zip((1, 2, 3), sums, rows, strict=True)
            ]
            for factor, y, grad in zip((1, 2, 3), sums, grads, strict=True):
                wrong += not (torch.equal(y, 2 * factor * x) and torch.equal(grad, got.x * factor))
        runtime.engine.group.gather(None, "end")
        return wrong


@pytest.mark.parametrize("lazy", [False, True], ids=["puts land early", "puts leave late"])
@pytest.mark.parametrize("faulty", [False, True], ids=["as it is", "without bare puts"])
def test_no_row_is_overwritten_while_it_is_needed(pools, lazy, faulty):
    assert any(pools(4, "cpu").run(wrong_passes, lazy, faulty)) == faulty
