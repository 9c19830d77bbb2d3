"""Random calls of the experts, with their results in float64."""

import random
from itertools import pairwise

import torch

from overlap.cuda import FRAME, Plan, Stream, driver
from overlap.experiments import reference
from overlap.experts import Batch, Shape, Split, Weights, choose
from overlap.fp8 import pack

NAMES = ("output", "x", "routing", "gate_up", "down")
#: Of the two adapters. 72 takes two steps of a tile.
RANKS = [(16, 16), (8, 0), (0, 24), (72, 8)]


class Problem:
    """Random sizes, chunks and loads, with empty experts and missing picks. The first rows are
    the rank's own tokens, and the others have been received."""

    def __init__(self, seed, dtype, fp8=False, ranks=(), device="cuda"):
        dice = random.Random(seed)
        torch.manual_seed(seed)
        hidden = dice.choice([8, 64, 136, 256, 520, 1024, 2880])
        intermediate = dice.choice([8, 64, 72, 128, 264, 768])
        if fp8:
            hidden, intermediate = dice.choice([128, 640, 2048]), dice.choice([128, 384, 768])
        self.fp8 = fp8
        self.experts, self.top_k = dice.choice([1, 3, 8, 33]), dice.choice([1, 2, 5, 8, 11])
        rows = dice.choice([40, 129, 700, 3000])
        self.device = torch.empty(0, device=device).device
        if device == "cpu":
            hidden, rows = min(hidden, 136), min(rows, 40)

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, device=self.device) * scale).to(dtype)

        self.x, self.grad = normal(rows, hidden), normal(rows, hidden)
        self.weights = Weights(
            normal(self.experts, 2 * intermediate, hidden, scale=hidden**-0.5),
            normal(self.experts, hidden, intermediate, scale=intermediate**-0.5),
        )
        lora = []
        for rank, matrices in zip(ranks, self.weights, strict=False):
            _, outputs, inputs = matrices.shape
            a = normal(self.experts, rank, inputs, scale=inputs**-0.5)
            b = normal(self.experts, outputs, rank, scale=max(rank, 1) ** -0.5)
            lora += [a, b] if rank else [None, None]
        self.weights = self.weights._replace(lora=tuple(lora))
        loads = [0.2, 1] + [dice.choice([0, 0.01, 1, 4]) for _ in range(self.experts - 1)]
        picks = torch.multinomial(torch.tensor(loads), rows * self.top_k, replacement=True) - 1
        self.ids = picks.view(rows, self.top_k).int().to(self.device)
        self.routing = torch.rand(rows, self.top_k, device=self.device)
        cuts, self.tokens = dice.choice([0, 1, 3]), dice.choice([0, rows // 3, rows // 2, rows])
        self.bounds, self.starts = (
            [0, *sorted(dice.choices(range(end + 1), k=cuts)), end]
            for end in (self.tokens, rows - self.tokens)
        )

    def split(self, tensor):
        return Split(*(part.clone() for part in tensor.tensor_split([self.tokens])))

    def run(self, kernels, sms=None, tile=256, frozen=False):
        ids, chunks, weights = self.split(self.ids), len(self.bounds) - 1, self.weights
        counts = [
            (torch.cat([ids.own[slice(*own)], ids.received[slice(*received)]]).flatten() + 1)
            .bincount(minlength=self.experts + 1)[1:]
            .tolist()
            for own, received in zip(pairwise(self.bounds), pairwise(self.starts), strict=True)
        ]
        picks, starts = list(map(sum, counts)), self.ids.new_tensor(self.starts)
        room = (len(ids.received), max(1, sum(picks)), max(1, *picks))
        batch = Batch(self.tokens, self.bounds, starts, *room, self.starts, counts)
        # Another rank's experts come first in the own tokens' ids, and stand in for "no pick".
        ids, sizes = ids._replace(own=ids.own.long() + 5), weights.down.shape
        shape = Shape(
            self.x.dtype, *sizes, self.top_k, 5, chunks, 1, True, len(self.x), weights.lora_ranks()
        )
        stream = Stream(self.device, None, sms or driver.sm_count(self.device))
        path = choose(weights, self.top_k, kernels, fp8=self.fp8, tile=tile)
        assert path.name == ("hopper" if kernels == "auto" else "torch")
        if self.fp8:
            weights = weights._replace(quantized=path.quantize(weights.gate_up, weights.down))

        plans = Plan(self.device), Plan(self.device)
        wanted = (not frozen, not frozen, False, False, *(f is not None for f in weights.lora))
        for chunk in range(chunks):
            path.forward.lower(plans[0], stream, shape, FRAME, chunk)
            path.backward.lower(plans[1], stream, shape, FRAME, chunk)
        path.backward.lower_weight_grads(plans[1], stream, shape, FRAME, wanted, 0.5)

        x, grad = (self.split(pack(rows) if self.fp8 else rows) for rows in (self.x, self.grad))
        out, *grads = (
            self.split(torch.full_like(like, torch.nan)) for like in (self.x, self.x, self.routing)
        )
        forward = path.forward(shape, weights, batch, x, ids, self.split(self.routing), out)
        plans[0].run(forward)
        backward = path.backward(shape, self.weights, batch, forward.saved, x, grad, *grads, wanted)
        plans[1].run(backward)
        return [*map(torch.cat, (out, *grads)), *(g for g in backward.grads if g is not None)]

    def exact(self):
        def leaf(tensor):
            return tensor.double().requires_grad_()

        x, routing, weights = leaf(self.x), leaf(self.routing), self.weights.map(leaf)
        merged = (
            matrices if adapter is None else matrices + adapter.b @ adapter.a
            for matrices, adapter in zip(weights, weights.adapters(), strict=False)
        )
        y = reference.experts(x, self.ids, routing, Weights(*merged))
        trained = [tensor for tensor in weights.tensors() if tensor is not None]
        grads = torch.autograd.grad(y, [x, routing, *trained], self.grad.double())
        return [y.detach(), *grads[:2], *(grad / 2 for grad in grads[2:])]
