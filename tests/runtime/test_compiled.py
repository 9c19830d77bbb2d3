"""`torch.compile(fullgraph=True)` on models with our layers, against the same models eagerly."""

import copy
import gc
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.errors import InputError
from overlap.runtime import compiled
from overlap.runtime.sharding import local
from tests.integrations.families import TEXT, stock
from tests.ranks import shared_runtime
from tests.runtime.test_callers_weights import drawn

#: Inductor reuses memory and recomputes, which the other does not. On a CPU it takes long.
BACKENDS = ["aot_eager", "inductor"]


@pytest.fixture(autouse=True)
def _forget_graphs():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, runtime, recomputes=False, **options):
        super().__init__()
        self.norm, self.recomputes = nn.RMSNorm(16, device=runtime.device), recomputes
        self.moe = overlap.MoE(16, 8, 4, 2, runtime, **options)

    def inner(self, x):
        return x + self.moe(self.norm(x) * 2).tanh()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False) if self.recomputes else self.inner(x)


def model_of(runtime, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    return nn.Sequential(Block(runtime, **options), Block(runtime, **options))


def results(model, x):
    """The output, all gradients and the routers' loads."""
    model.zero_grad()
    routers = [block.moe.router for block in model.modules() if isinstance(block, Block)]
    for router in routers:
        router.load = None
    y = model(x)
    losses = [r.take_balance_loss() for r in routers if r.config.balance_loss]
    sum(losses, y.float().square().sum()).backward()
    grads = [local(p.grad) for p in model.parameters() if p.requires_grad]
    return y, grads, [(router.last_load, router.load) for router in routers]


def compare(model, fast, device, lengths=(24, 24, 24), warm=1, tolerance=1e-4):
    for step, length in enumerate(lengths):
        x = torch.randn(length, 16, device=device) + 2 * step * torch.randn(16, device=device)
        with torch.compiler.set_stance("default" if step < warm else "fail_on_recompile"):
            got = results(fast, x)
        assert not compiled._graphs
        torch.testing.assert_close(got, results(model, x), rtol=tolerance, atol=tolerance)


OPTIONS = {
    "all parts": {"shared_experts": 1, "bias": True, "balance_loss": 0.1, "bias_step": 0},
    "recomputed": {"recomputes": True},
}


def whole_model(settings, backend, options):
    runtime = shared_runtime(**settings)
    model = model_of(runtime, **options)
    torch.manual_seed(runtime.rank)
    compare(model, torch.compile(model, backend=backend, fullgraph=True), runtime.device)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.quick(backend="aot_eager", options="all parts")
def test_one_graph_whatever_the_routing(pools, device, backend, options):
    settings = {"device": device, "transport": "peer"}
    pools(2, device).run(whole_model, settings, backend, OPTIONS[options])


def test_blocks_and_their_copies_share_one_graph_for_any_number_of_tokens():
    model = model_of(shared_runtime(device="cpu"))
    model.append(copy.deepcopy(model[0]))
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    options = {"backend": backend, "fullgraph": True, "dynamic": True}
    fast = nn.Sequential(nn.Identity(), *(torch.compile(block, **options) for block in model))
    fast[0].register_forward_hook(lambda _, __, x: x.clone().requires_grad_())
    compare(model, fast, "cpu", lengths=(24, 7, 50))
    assert len(graphs) == 1


def test_a_frozen_router_autocast_and_evaluation():
    runtime = shared_runtime(device="cpu")
    model = model_of(runtime)[:1]
    for frozen in (model[0].norm, model[0].moe.router):
        frozen.requires_grad_(False)
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        compare(model, fast, "cpu")
    x = torch.randn(5, 16)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))


def test_experts_in_fp8():
    model = model_of(shared_runtime(device="cpu"), expert_dtype="fp8")[:1]
    compare(model, torch.compile(model, backend="aot_eager", fullgraph=True), "cpu")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.quick(backend="aot_eager")
def test_the_callers_weights(device, backend):
    runtime, (floats, ids) = shared_runtime(device=device), drawn(device)
    leaves = [tensor.requires_grad_() for tensor in floats.values()]

    def call(ids):
        return runtime.experts(topk_ids=ids, **{name: t.sin() for name, t in floats.items()})

    fast = torch.compile(call, backend=backend, fullgraph=True)
    got, want = (torch.autograd.grad(run(ids).square().sum(), leaves) for run in (fast, call))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match="expert id 4"):
        fast(ids + 1)


def test_the_backward_op_reads_its_own_inputs_and_not_the_forward_ops_memory():
    runtime, (floats, ids) = shared_runtime(device="cpu"), drawn()
    leaves = [tensor.requires_grad_() for tensor in floats.values()]
    want = torch.autograd.grad(runtime.experts(topk_ids=ids, **floats).sum(), leaves)
    with torch.no_grad():
        reused, wanted = [leaf.clone() for leaf in leaves], [True] * 6
        address = runtime._callers_weights._address.number
        y, ticket = torch.ops.overlap.experts(
            address,
            ids,
            reused,
            wanted,
            [True] * 4,
            "silu",
            [float(one) for one in overlap.Activation()[1:]],
            False,
        )
        for tensor in reused:
            tensor.fill_(torch.nan)
        got = torch.ops.overlap.experts_backward(ticket, torch.ones_like(y), ids, leaves, wanted)
    torch.testing.assert_close(got, want)


def test_what_a_call_keeps_lasts_as_long_as_its_graph():
    model = model_of(shared_runtime(device="cpu"))
    fast, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(8, 16)
    gc.collect()
    y = fast(x)
    first = torch.autograd.grad(y.sum(), [*model.parameters()], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [*model.parameters()]), first)
    assert not compiled._graphs
    y = fast(x)
    assert len(compiled._graphs) == 2
    del y
    assert not compiled._graphs

    copying = mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone)  # as pinning does
    with torch.autograd.graph.save_on_cpu(), copying:
        y = fast(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), [*model.parameters()]), first)
    assert not compiled._graphs
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        y = fast(x)
    with pytest.raises(InputError, match="replaced its saved tensors"):
        y.sum().backward()


def test_a_balance_loss_inside_compiled_recomputation_is_a_graph_break():
    model = model_of(shared_runtime(device="cpu"), recomputes=True, balance_loss=0.1)[:1]
    x = torch.randn(8, 16)
    torch.testing.assert_close(results(torch.compile(model, backend="eager"), x), results(model, x))


def tensor_parallel():
    runtime, mesh = shared_runtime(device="cpu"), init_device_mesh("cpu", (2,))
    layer, x = model_of(runtime)[0].moe, distribute_tensor(torch.randn(8, 16), mesh, [Shard(0)])
    outputs = [run(x) for run in (torch.compile(layer, backend="aot_eager"), layer)]
    weight = layer.experts.down_proj
    grads = [torch.autograd.grad(y.to_local().square().sum(), weight)[0] for y in outputs]
    torch.testing.assert_close(*([local(y), local(g)] for y, g in zip(outputs, grads, strict=True)))


def test_tensor_parallelism_is_a_graph_break(pools):
    pools(2, "cpu").run(tensor_parallel)


def wrapped_and_paired(wrap):
    runtime, grads = shared_runtime(device="cpu", transport="peer"), []
    for compiles in (True, False):
        model = model_of(runtime)
        for block in model if compiles else ():
            # FSDP2's hooks are a graph break.
            block.moe.compile(backend="aot_eager", fullgraph=wrap is overlap.replicate)
        model = wrap(model, runtime)
        torch.manual_seed(runtime.rank)
        overlap.forward_backward(
            model, lambda x, m=model: m(x).square().sum(), torch.randn(3, 9, 16)
        )
        grads.append([local(parameter.grad) for parameter in model.parameters()])
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("wrap", [overlap.replicate, overlap.fully_shard])
def test_compiled_layers_inside_a_wrapper_in_pairs(pools, wrap):
    pools(2, "cpu").run(wrapped_and_paired, wrap)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.quick(family="qwen3_moe")
def test_a_transformers_model(family):
    model = overlap.parallelize(stock(family), shared_runtime(device="cpu"))
    fast = torch.compile(model, backend="aot_eager", fullgraph=True)
    losses = (run(input_ids=TEXT, labels=TEXT, use_cache=False).loss for run in (fast, model))
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
    )
