"""Random calls of the experts, with their results in float64."""

import random
from itertools import pairwise

import torch

from overlap.cuda import FRAME, Plan, Stream, driver
from overlap.experiments import reference
from overlap.experts import Activation, Batch, Copies, Form, Shape, Split, Weights, choose
from overlap.fp8 import pack

NAMES = ("output", "x", "routing", "gate_up", "down")
#: Of the two adapters. 72 takes two steps of a tile.
RANKS = [(16, 16), (8, 0), (0, 24), (72, 8)]
BOTH = (True, True)
#: The limits are low, so that many numbers meet them.
FORMS = {
    "gpt-oss": Form(Activation(limit=1, alpha=1.702, offset=1, interleaved=True), BOTH, BOTH),
    "clamped": Form(Activation(limit=0.75), biased=(True, False)),
    "clamped after": Form(Activation(limit=0.5, clamps_result=True), (True, False), (False, True)),
    "gelu": Form(Activation("gelu", interleaved=True), (False, True)),
    "gelu_tanh": Form(Activation("gelu_tanh")),
    "relu": Form(Activation("relu", gated=False), BOTH, BOTH),
    "relu2": Form(Activation("relu2", gated=False)),
    "llama4": Form(Activation(weights_input=True), BOTH),
    "softcapped": Form(Activation(gate_softcap=0.75, up_softcap=1.5)),
}


def _bank(weights, part):
    """In memory of its own, so that a kernel cannot read on into the other's."""
    weights = weights.map(lambda tensor: tensor[part].clone())
    return weights._replace(quantized=tuple(tensor[part].clone() for tensor in weights.quantized))


def assert_copies_change_no_bit(run):
    plain = run()
    for spare in (1, 3):
        assert all(map(torch.equal, plain, run(spare=spare)))


class Problem:
    """Random sizes, chunks and loads, with empty experts and missing picks. The first rows are
    the rank's own tokens, and the others have been received."""

    def __init__(self, seed, dtype, fp8=False, ranks=(), device="cuda", form=None, sizes=None):
        """`sizes` are the rows, H, I, E and k, if neither they nor the loads are to be random."""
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
        if sizes:
            rows, hidden, intermediate, self.experts, self.top_k = sizes

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, device=self.device) * scale).to(dtype)

        self.x, self.grad = normal(rows, hidden), normal(rows, hidden)
        activation, transposed, biased, _ = form or Form()
        shapes = ((1 + activation.gated) * intermediate, hidden), (hidden, intermediate)
        matrices = [normal(self.experts, *shape, scale=shape[1] ** -0.5) for shape in shapes]
        self.weights = Weights(
            *(m.mT.contiguous().mT if t else m for m, t in zip(matrices, transposed, strict=True)),
            *(
                normal(self.experts, s[0]) if b else None
                for s, b in zip(shapes, biased, strict=True)
            ),
            activation,
        )
        lora = []
        for rank, matrices in zip(ranks, self.weights, strict=False):
            _, outputs, inputs = matrices.shape
            a = normal(self.experts, rank, inputs, scale=inputs**-0.5)
            b = normal(self.experts, outputs, rank, scale=max(rank, 1) ** -0.5)
            lora += [a, b] if rank else [None, None]
        self.weights = self.weights._replace(lora=tuple(lora))
        loads = [0.2, 1] + [dice.choice([0, 0.01, 1, 4]) for _ in range(self.experts - 1)]
        if sizes:
            loads[1:] = [(1, 2, 0)[expert % 3] for expert in range(self.experts)]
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

    def run(self, kernels, sms=None, tile=256, frozen=False, totals=(None, None), spare=0):
        """The last `spare` experts are copies, whose gradients are then joined to the others'."""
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
        kind = weights.kind()
        shape = Shape(self.x.dtype, *sizes, self.top_k, 5, chunks, 1, True, len(self.x), kind.form)
        shape, own = shape._replace(spare=spare), self.experts - spare
        stream = Stream(self.device, None, sms or driver.sm_count(self.device))
        path = choose(kind, self.top_k, kernels, fp8=self.fp8, tile=tile)
        assert path.name == ("hopper" if kernels == "auto" else kernels)
        if self.fp8:
            weights = weights._replace(quantized=path.quantize(weights.gate_up, weights.down))

        plans = Plan(self.device), Plan(self.device)
        wanted = [t is not None and (n > 1 or not frozen) for n, t in enumerate(weights.tensors())]
        for chunk in range(chunks):
            path.forward.lower(plans[0], stream, shape, FRAME, chunk)
            path.backward.lower(plans[1], stream, shape, FRAME, chunk)
        path.backward.lower_weight_grads(plans[1], stream, shape, FRAME, wanted, 0.5)

        x, grad = (self.split(pack(rows) if self.fp8 else rows) for rows in (self.x, self.grad))
        out, *grads = (
            self.split(torch.full_like(like, torch.nan)) for like in (self.x, self.x, self.routing)
        )
        weights, slots = (_bank(weights, part) for part in (slice(own), slice(own, None)))
        copies = Copies(path.forward.reads(slots)) if spare else None
        forward = path.forward(shape, weights, batch, x, ids, self.split(self.routing), out, copies)
        plans[0].run(forward)
        if spare:
            pairs = zip(slots.tensors(), wanted, strict=True)
            empty = [torch.full_like(one, torch.nan) if want else None for one, want in pairs]
            copies = Copies(path.backward.reads(slots, (None, *slots.quantized)), empty)
        backward = path.backward(
            shape, weights._replace(quantized=()), batch, forward.saved, x, grad, *grads, wanted,
            totals, copies,
        )  # fmt: skip
        plans[1].run(backward)
        results = [g for g in backward.grads if g is not None]
        if spare:
            results = map(torch.cat, zip(results, (g for g in empty if g is not None), strict=True))
        return [*map(torch.cat, (out, *grads)), *results]

    def assert_as_accurate_as_pytorch(self, ours):
        """Over each whole result of plain experts, and in its worst row."""
        for name, got, other, want in zip(
            NAMES, ours, self.run("torch"), self.exact(), strict=True
        ):
            assert (got - want).norm() <= 1.5 * (other - want).norm(), name
            worst = reference.worst_row(got, want)
            assert worst <= 1.5 * reference.worst_row(other, want) < 0.1, name

    def exact(self):
        def leaf(tensor):
            return tensor.double().requires_grad_()

        x, routing, weights = leaf(self.x), leaf(self.routing), self.weights.map(leaf)
        merged = (
            matrices if adapter is None else matrices + adapter.b @ adapter.a
            for matrices, adapter in zip(weights, weights.adapters(), strict=False)
        )
        y = reference.experts(x, self.ids, routing, Weights(*merged, *weights[2:5]))
        trained = [tensor for tensor in weights.tensors() if tensor is not None]
        grads = torch.autograd.grad(y, [x, routing, *trained], self.grad.double())
        return [y.detach(), *grads[:2], *(grad / 2 for grad in grads[2:])]
