"""A layer on any number of ranks, beside a float64 loop over the experts in one process."""

import functools
from dataclasses import dataclass, replace

import torch

import overlap
from overlap.experiments import reference
from overlap.experts import ACTIVATIONS, Weights
from overlap.runtime.sharding import local
from tests.ranks import shared_runtime

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 4e-2}


@dataclass(frozen=True)
class Case:
    tokens: tuple = (8, 8)
    hidden: int = 64
    intermediate: int = 32
    experts: int = 4
    top_k: int = 2
    #: By default fp32 on a CPU, and on a GPU bf16, which takes the fast path.
    dtype: torch.dtype | None = None
    #: Rows of picks, which the tokens take in turn. "router" uses the layer's own.
    picks: tuple | str | None = None
    id_dtype: torch.dtype = torch.int64
    activation: str = "silu"
    bias: bool = False
    expert_dtype: str = "bf16"
    autocast: bool = False
    views: bool = False
    seed: int = 0

    def on(self, runtime):
        default = torch.bfloat16 if runtime.device.type == "cuda" else torch.float32
        return replace(self, dtype=self.dtype or default)

    def inputs(self, rank):
        """x, ids, routing weights and the output's gradient, on the CPU."""
        random, tokens = (
            torch.Generator().manual_seed(100 * (self.seed + 1) + rank),
            self.tokens[rank],
        )
        x, grad = torch.randn(2, tokens, self.hidden, generator=random).to(self.dtype)
        ids = torch.rand(tokens, self.experts, generator=random).topk(self.top_k).indices
        if isinstance(self.picks, tuple):
            ids = torch.tensor(self.picks)[torch.arange(tokens) % len(self.picks)]
        weights = torch.rand(tokens, self.top_k, generator=random) + 0.1
        return x, ids.to(self.id_dtype), weights, grad

    def parameters(self, experts):
        """Global parameters by name, on the CPU."""
        random = torch.Generator().manual_seed(self.seed)
        shapes = {
            "router.weight": (self.experts, self.hidden),
            "experts.gate_up_proj": (experts, 2 * self.intermediate, self.hidden),
            "experts.down_proj": (experts, self.hidden, self.intermediate),
        }
        if self.bias:
            shapes["experts.gate_up_proj_bias"] = (experts, 2 * self.intermediate)
            shapes["experts.down_proj_bias"] = (experts, self.hidden)
        return {
            name: (torch.randn(shape, generator=random) / shape[-1] ** 0.5).to(self.dtype)
            for name, shape in shapes.items()
        }


def held_experts(case, runtime):
    return case.experts // (runtime.config.mirror or 1)


def own_part(name, tensor, runtime):
    return tensor.chunk(runtime.ep_size)[runtime.ep_rank] if "experts." in name else tensor


def build(case, runtime):
    layer = overlap.MoE(
        case.hidden,
        case.intermediate,
        case.experts,
        case.top_k,
        runtime,
        activation=case.activation,
        bias=case.bias,
        expert_dtype=case.expert_dtype,
        dtype=torch.float32 if case.autocast else case.dtype,
    )
    with torch.no_grad():
        for name, value in case.parameters(held_experts(case, runtime)).items():
            local(layer.get_parameter(name)).copy_(own_part(name, value, runtime))
    return layer


def strided(tensor):
    """The same values, not contiguous and not aligned."""
    wide = tensor.new_zeros(len(tensor), 2 * tensor.shape[1] + 1)
    wide[:, 1::2] = tensor
    return wide[:, 1::2]


def forward(case, layer):
    """Runs the forward pass. Returns a function that runs the backward and gives all results."""
    runtime = layer.experts.runtime
    tensors = [part.to(runtime.device) for part in case.inputs(runtime.rank)]
    x, ids, weights, grad = map(strided, tensors) if case.views else tensors
    x = (x.float() if case.autocast else x).requires_grad_()
    with torch.autocast(runtime.device.type, case.dtype, enabled=case.autocast):
        if case.picks == "router":
            y, leaves = layer(x), {"x": x, **dict(layer.named_parameters())}
        else:
            y = layer.experts(x, ids, weights.requires_grad_())
            leaves = {"x": x, "weights": weights, **dict(layer.experts.named_parameters("experts"))}

    def backward():
        grads = torch.autograd.grad(y, list(leaves.values()), grad)
        return {"y": y.detach(), **dict(zip(leaves, map(local, grads), strict=True))}

    return backward


def expected(case, runtime):
    """This rank's part of the reference's results, by DDP's convention."""
    fp8_rows = runtime.config.dispatch_dtype == "fp8"
    peers = tuple(runtime.transport.health.peers)
    results, grads = whole_reference(
        case, held_experts(case, runtime), peers, runtime.rank, fp8_rows
    )
    scale = runtime.ep_size if runtime.config.expert_grads == "mean" else 1
    return results | {name: own_part(name, grad, runtime) / scale for name, grad in grads.items()}


@functools.lru_cache(4)
def whole_reference(case, held, peers, own_rank, fp8_rows):
    """One rank's results, and every expert's gradients. Tests in a row often have the same case."""
    parameters = {n: p.double().requires_grad_() for n, p in case.parameters(held).items()}
    router, *experts = parameters.values()
    weights = Weights(*experts, activation=ACTIVATIONS.get(case.activation, case.activation))
    results = {}
    for rank in peers:
        x, ids, routing, grad = case.inputs(rank)
        x, routing = x.double().requires_grad_(), routing.double().requires_grad_()
        chosen = routing
        if case.picks == "router":
            best, ids = (x @ router.T).softmax(-1).topk(case.top_k)
            chosen, router.grad = best / best.sum(-1, keepdim=True), None
        y = reference.experts(
            x,
            torch.where(ids < 0, ids, ids % held),
            chosen,
            weights,
            fp8_rows=fp8_rows,
            fp8_experts=case.expert_dtype == "fp8",
        )
        y.backward(grad.double())
        if rank == own_rank:
            results = {"y": y.detach(), "x": x.grad, "weights": routing.grad}
            results["router.weight"] = router.grad
    return results, {name: parameter.grad for name, parameter in list(parameters.items())[1:]}


def assert_matches(results, case, runtime):
    want = expected(case, runtime)
    # Rounded to 16 bits first, some numbers fall on the other side of an FP8 step.
    flips = case.expert_dtype == "fp8" and case.dtype.itemsize == 2
    for name, result in results.items():
        error = reference.worst_row(result.cpu(), want[name])
        assert error < (0.15 if flips else TOLERANCE[case.dtype]), (
            f"a row of {name} is off by {error}"
        )


def matches(settings, case=Case(), **more_settings):
    """Checks the output and every gradient, row by row."""
    runtime = shared_runtime(**settings, **more_settings)
    case = case.on(runtime)
    layer = build(case, runtime)
    results = forward(case, layer)()
    runtime.check()
    assert results["y"].dtype == case.dtype
    assert_matches(results, case, runtime)
    return layer.experts.path.name
