"""The halves of a step on their own: the experts without transfers, and the reverse."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from overlap import experts, fp8
from overlap.a2a import Format, Kind, Rows
from overlap.config import RuntimeConfig
from overlap.cuda import FRAME, Cache, Plan, Stream
from overlap.experiments import loads
from overlap.experiments.bench.workload import Tokens, Workload
from overlap.experts import Split
from overlap.runtime import Runtime
from overlap.runtime.passes import Call, Pass
from overlap.runtime.spec import codec_of
from overlap.schedulers import costs
from overlap.sm_partition import Lanes

_MATRICES = (True, True, False, False)


class Compute:
    """The experts' forward and backward, in one chunk, on the rows that this rank receives."""

    def __init__(self, workload: Workload) -> None:
        runtime = workload.runtime
        ids, count = loads.levelled(runtime.engine, workload.ids, workload.experts.num_experts)
        with torch.no_grad():
            self._weights = workload.local_weights().map(Tensor.detach)
            if count > workload.experts.num_experts:  # any weights will do for the copies
                stand_ins = torch.arange(count // runtime.transport.ranks) % len(self._weights.down)
                self._weights = self._weights.map(lambda weight: weight[stand_ins])
            got = runtime.dispatch(workload.x, ids, workload.weights, count)
            grad = runtime.dispatch(workload.grad, ids, workload.weights, count).x
        x, top_k = got.x, got.topk_ids.shape[1]
        self._choose = partial(
            experts.choose_for, kind=self._weights.kind(), top_k=top_k, fp8=workload.fp8_experts
        )
        self.path = self._choose(runtime.config)
        if self.path.quantize:
            x, grad = fp8.pack(x), fp8.pack(grad)
            quantized = self.path.quantize(self._weights.gate_up, self._weights.down)
            self._weights = self._weights._replace(quantized=quantized)
        self._x, self._grad = Split(x), Split(grad)
        self._picks = Split(got.topk_ids), Split(got.topk_weights)
        self._shape, batch = experts.own_rows_only(self._weights, len(x), top_k)
        counts = got.topk_ids[got.topk_ids >= 0].bincount(minlength=self._shape.experts).tolist()
        picks = max(1, sum(counts))
        self._batch = batch._replace(picks=picks, chunk_picks=picks, counts=[counts])
        self._plans = Cache[tuple[Plan, Plan]]()

    def under(self, settings: RuntimeConfig) -> Self:
        """The same with their `gemm` and `gemm_tile`."""
        other = copy(self)
        other.path = self._choose(settings)
        return other

    def _lower(self, stream: Stream) -> tuple[Plan, Plan]:
        forward, backward, shape = Plan(stream.device), Plan(stream.device), self._shape
        self.path.forward.lower(forward, stream, shape, FRAME, 0)
        self.path.backward.lower(backward, stream, shape, FRAME, 0)
        self.path.backward.lower_weight_grads(backward, stream, shape, FRAME, _MATRICES, 1.0)
        return forward, backward

    @torch.no_grad()
    def __call__(
        self, stream: Stream, totals: Sequence[Tensor | None] = (None, None)
    ) -> list[Tensor | None]:
        """Gives the weights' gradients, which are added to any `totals`."""
        call, shape = (self._shape, self._weights, self._batch), self._shape
        plans = self._plans.get((self.path, stream.queue, stream.sms), self._lower, stream)
        with stream.use():
            out = Split(self._weights.down.new_empty((self._batch.tokens, shape.hidden)))
            this: Any = self.path.forward(*call, self._x, *self._picks, out)
            plans[0].run(this)
            saved, grad_weights = this.saved, Split(torch.empty_like(self._picks[1].own))
            del this
            this = self.path.backward(
                *call, saved, self._x, self._grad, out, grad_weights, _MATRICES, totals
            )
            plans[1].run(this)
        return this.grads

    def on_lane(self, lanes: Lanes) -> None:
        """On the compute lane, in the order of the caller's stream."""
        lanes.follow_caller()
        self(lanes.compute)
        lanes.join_caller()


class Transfers:
    """A dispatch and a combine with nothing between them. Only the comm lane has work.

    With spare experts the rows go where they would, but no weights travel. With `sizes` they go in
    that layer's chunks, and the compute lane makes its handshakes, so that two hops work at once.
    """

    def __init__(
        self, tokens: Tokens, runtime: Runtime, experts: int, sizes: costs.Layer | None = None
    ) -> None:
        self._engine = engine = runtime.engine
        self._sizes, lanes = sizes, engine.lanes
        self._lanes = lanes if sizes else replace(lanes, compute=lanes.comm)
        ids, experts = loads.levelled(engine, tokens.ids, experts)
        self._tokens = engine.tokens(tokens.x, ids, tokens.weights)
        self._experts, self._codec = experts, codec_of(engine, tokens.dtype, tokens.fp8_experts)
        self._row = Format(tokens.dtype, tokens.x.shape[1], tokens.ids.shape[1])
        self._sent: Rows
        self.plan_and_dispatch()
        before = sum(runtime.counters.bytes_received.values())
        self.combine()
        back = sum(runtime.counters.bytes_received.values()) - before
        sent = self._sent.x.shape[1] * self._sent.x.itemsize
        #: What each pass moves to or from other ranks, not counting the picks.
        self.bytes = {"dispatch": back // self._row.bytes * sent, "combine": back}

    def _run(self, kind: Kind, tokens: Rows | None, back: Format | None) -> None:
        with self._engine.running():
            Pass().run(self._call, kind, tokens, back, self._lanes)

    def plan_and_dispatch(self) -> None:
        """Pack and count the tokens, and send them until they are in their ranks' GPU memory."""
        engine, tokens = self._engine, self._tokens
        with engine.running():
            self._sent = Rows(self._codec.encode(tokens.x), tokens.ids, tokens.weights)
            self._call = Call.begin(
                engine, self._sent, self._row, layer=-1, experts=self._experts, grad=False,
                sizes=self._sizes,
            )  # fmt: skip
        self._run(Kind.PLAN, self._sent, None)

    def combine(self) -> None:
        """Sum, for each token, whatever its ranks' buffers hold."""
        self._run(Kind.FORWARD_COMBINE, None, self._row)

    def there_and_back(self) -> None:
        """A pass's traffic, with no wait on the host."""
        self._run(Kind.BACKWARD_DISPATCH, Rows(self._sent.x), self._row)
