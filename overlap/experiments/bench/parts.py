"""The halves of a step on their own: the experts without transfers, and the reverse."""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from overlap import experts, fp8
from overlap.a2a import Exchange
from overlap.cuda import Stream, driver
from overlap.experiments.bench.workload import Tokens, Workload
from overlap.runtime import Runtime
from overlap.runtime.exchange import plan_of
from overlap.runtime.function import batch_of
from overlap.schedulers import Phase, execute, transfer
from overlap.sm_partition import Lanes


class Compute:
    """The experts' forward and backward, in one chunk, on the rows that this rank receives."""

    def __init__(self, workload: Workload) -> None:
        runtime, count = workload.runtime, workload.experts.num_experts
        with torch.no_grad():
            self._weights = workload.local_weights().map(Tensor.detach)
            got = runtime.dispatch(workload.x, workload.ids, workload.weights, count)
            self._grad = runtime.dispatch(workload.grad, workload.ids, workload.weights, count).x
        self._ids, self._pick_weights = got.topk_ids.int(), got.topk_weights
        x, top_k, kernels = got.x, got.topk_ids.shape[1], runtime.config.kernels
        self._choose = partial(
            experts.choose, self._weights, top_k, kernels, fp8=workload.fp8_experts
        )
        self.path = self._choose(tile=runtime.config.gemm_tile)
        if self.path.quantize:
            x, self._grad = fp8.pack(x), fp8.pack(self._grad)
            quantized = self.path.quantize(self._weights.gate_up, self._weights.down)
            self._weights = replace(self._weights, quantized=quantized)
        self._batch = batch_of(plan_of(got), x)

    def with_tile(self, tile: int) -> Self:
        """The same with another `gemm_tile`."""
        other = copy(self)
        other.path = self._choose(tile=tile)
        return other

    @torch.no_grad()
    def __call__(self, stream: Stream) -> list[Tensor | None]:
        weights, batch = self._weights, self._batch
        with driver.context(stream.device), stream.use():
            out = weights.down.new_empty((len(batch.x), weights.down.shape[1]))
            grad_weights = torch.empty_like(self._pick_weights)
            forward = self.path.forward(weights, batch, stream)
            forward.run(0, self._ids, self._pick_weights, out)
            saved, wanted = forward.saved, (True, True, False, False)
            del forward
            backward = self.path.backward(weights, batch, stream, saved, self._grad, wanted)
            backward.run(0, out, grad_weights)
            backward.weight_grads(1.0)
        return backward.grads

    def on_lane(self, lanes: Lanes) -> None:
        """On the compute lane, in the order of the caller's stream."""
        lanes.follow_caller()
        self(lanes.compute)
        Stream.current(lanes.compute.device).wait(lanes.compute.record())


class Transfers:
    """A dispatch and a combine with nothing between them. Only the comm lane moves rows."""

    def __init__(self, tokens: Tokens, runtime: Runtime, experts: int) -> None:
        self._runtime = runtime
        # The hand-offs that the compute lane would make go on the comm lane too.
        self._lanes = replace(runtime.engine.lanes, compute=runtime.engine.lanes.comm)
        self._tokens = runtime.engine.tokens(tokens.x, tokens.ids, tokens.weights)
        self._experts, self._fp8_experts = experts, tokens.fp8_experts
        self._sent = self._tokens
        self.plan_and_dispatch()
        self._sent = replace(self._tokens, x=self._call.codec.depart(self._tokens.x))
        hidden = tokens.x.shape[1]
        before = sum(runtime.counters.bytes_received.values())
        self.combine()
        back = sum(runtime.counters.bytes_received.values()) - before
        size = hidden * tokens.x.itemsize
        sent = self._sent.x.shape[1] * self._sent.x.itemsize
        #: What each pass moves to or from other ranks, not counting the picks.
        self.bytes = {"dispatch": back // size * sent, "combine": back}

    def plan_and_dispatch(self) -> None:
        """Plan on the comm lane, after all that is queued, and dispatch."""
        self._call = self._runtime.engine.plan(
            self._tokens,
            layer=-1,
            experts=self._experts,
            grad=False,
            fp8_experts=self._fp8_experts,
            stream=self._lanes.comm,
        )
        self.dispatch()

    def dispatch(self) -> None:
        """Send the tokens, packed beforehand, until they are in the GPU memory of their ranks."""
        with self._runtime.engine.running():
            lanes = self._lanes
            dispatch = self._call.dispatch(Exchange.FORWARD_DISPATCH, lanes, self._sent)
            work = {Phase.DISPATCH: dispatch.move, Phase.EXPERTS: dispatch.discard}
            execute(transfer(Phase.DISPATCH), lanes, work)

    def combine(self) -> None:
        """Sum, for each token, whatever its ranks' buffers hold."""
        with self._runtime.engine.running():
            lanes = self._lanes
            combine = self._call.combine(Exchange.FORWARD_COMBINE, lanes, self._tokens.x)

            def offer(chunk: int) -> None:
                combine.reserve(chunk)
                combine.offer(chunk)

            work = {Phase.EXPERTS: offer, Phase.COMBINE: combine.move}
            execute(transfer(Phase.COMBINE), lanes, work)

    def there_and_back(self) -> None:
        """A forward pass's traffic."""
        self.dispatch()
        self.combine()
