"""Tensor, sequence and context parallelism and hybrid sharding, against one process."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import overlap
from overlap.errors import ConfigError, InputError
from overlap.integrations.wrapped import unwrap
from tests.integrations.families import TEXT, assert_close, stock
from tests.integrations.models import WRAPPERS, gradients, weights
from tests.ranks import shared_runtime

CLOSE = {"rtol": 1e-3, "atol": 1e-5}


@functools.cache
def mesh_of(device, **axes):
    return init_device_mesh(device, tuple(axes.values()), mesh_dim_names=tuple(axes))


class Block(nn.Module):
    """With a `context` mesh, each of its ranks has a part of the sequence."""

    def __init__(self, runtime, context, router):
        super().__init__()
        self.context = context
        self.first, self.second = nn.RMSNorm(16), nn.RMSNorm(16)
        self.query, self.key, self.out = (nn.Linear(16, 16) for _ in range(3))
        self.moe = overlap.MoE(16, 8, 4, 2, runtime, shared_experts=1, bias_step=0.01, **router)

    def forward(self, x, mask):
        normed = self.first(x)
        query, key = self.query(normed), self.key(normed)
        if self.context:
            key = DTensor.from_local(key, self.context, [Shard(1)])
            key = key.full_tensor(grad_placements=[Partial()])
        query, key = (t.unflatten(2, (-1, 4)).transpose(1, 2) for t in (query, key))
        x = x + self.out(F.scaled_dot_product_attention(query, key, key).transpose(1, 2).flatten(2))
        return x + self.moe(self.second(x), mask)


class Model(nn.Module):
    def __init__(self, runtime, seed=0, context=None, **router):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(runtime, context, router) for _ in range(2))
        self.balances, self.sequence = bool(router), None
        self.to(runtime.device)

    def forward(self, x):
        mask = x[..., 0] > -1
        if self.sequence:
            x = DTensor.from_local(x, self.sequence).redistribute(placements=[Shard(1)])
        for block in self.blocks:
            x = block(x, mask)
        loss = (x.full_tensor() if self.sequence else x).square().mean()
        return loss + sum(block.moe.balance_loss() for block in self.blocks if self.balances)


def parallel(model, mesh, sequence=False):
    plan = {"query": ColwiseParallel(), "key": ColwiseParallel(), "out": RowwiseParallel()}
    if sequence:
        model.sequence = mesh
        plan |= {"first": SequenceParallel(), "second": SequenceParallel()}
        plan |= {name: ColwiseParallel(input_layouts=Shard(1)) for name in ("query", "key")}
        plan["out"] = RowwiseParallel(output_layouts=Shard(1), use_local_output=False)
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    return model


def batches(step, tokens=6):
    """Two micro-batches of four sequences."""
    return torch.randn(2, 4, tokens, 16, generator=torch.Generator().manual_seed(step))


def train(model, mine, optimizer=None, clip=overlap.clip_grad_norm_, tokens=6):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)
    seen = []
    for step in range(2):
        overlap.forward_backward(model, model, [mine(x) for x in batches(step, tokens)])
        seen += [gradients(model), float(clip(model.parameters(), 0.5))]
        optimizer.step()
        optimizer.zero_grad()
    return [*seen, weights(model)]


def alone(device, tokens=6, **router):
    return train(
        Model(shared_runtime(device=device), **router), lambda x: x.to(device), tokens=tokens
    )


def rows_of(mesh, axis="dp"):
    return lambda x: x.chunk(mesh[axis].size())[mesh.get_local_rank(axis)].to(mesh.device_type)


def tensor_parallel(device, wrapper, sequence, ep_size, stock_clip=False):
    runtime, mesh = shared_runtime(device=device, ep_size=ep_size), mesh_of(device, dp=2, tp=2)
    model = WRAPPERS[wrapper](parallel(Model(runtime), mesh["tp"], sequence), runtime)
    clip = nn.utils.clip_grad_norm_ if stock_clip else overlap.clip_grad_norm_
    return train(model, rows_of(mesh), clip=clip), unwrap(model).blocks[0].moe.router.last_load


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("sequence", "ep_size", "stock_clip"),
    [(False, 4, False), (True, 4, False), (False, 1, True), (True, 2, True)],
)
@pytest.mark.quick(sequence=True)
def test_tensor_parallel_ranks_train_like_one(
    pools, device, wrapper, sequence, ep_size, stock_clip
):
    results = pools(4, device).run(tensor_parallel, device, wrapper, sequence, ep_size, stock_clip)
    want = alone(device)
    for seen, _ in results:
        torch.testing.assert_close(seen, want, **CLOSE)
    real_tokens = (batches(1)[1, ..., 0] > -1).sum()
    assert sum(load.sum().cpu() for _, load in results) == 2 * real_tokens


def all_share(sequence, tokens):
    runtime, mesh = shared_runtime(device="cpu"), mesh_of("cpu", tp=2)
    model = parallel(Model(runtime, balance_loss=0.5), mesh, sequence)
    return train(overlap.fully_shard(model, runtime), lambda x: x, tokens=tokens)


@pytest.mark.parametrize(("sequence", "tokens"), [(True, 6), (False, 5), (False, 1)])
def test_the_balance_loss_is_over_all_the_shares_however_uneven(pools, sequence, tokens):
    for seen in pools(2, "cpu").run(all_share, sequence, tokens):
        torch.testing.assert_close(seen, alone("cpu", tokens, balance_loss=0.5), **CLOSE)


def norms_gradients():
    """Returns the norm without a wrapper, where a norm's gradient is a term on each rank."""
    runtime, mesh, x = shared_runtime(device="cpu"), mesh_of("cpu", tp=2), batches(0)[0]
    bare, wrapped = (parallel(Model(runtime), mesh, sequence=True) for _ in range(2))
    wrapper = overlap.replicate(wrapped, runtime)
    wrapper(x).backward()
    assert wrapped.blocks[0].first.weight.grad.placements == (Replicate(),)
    bare(x).backward()
    return overlap.clip_grad_norm_(bare.blocks[0].first.weight, 9)


def test_the_terms_of_a_sequence_parallel_gradient_are_summed(pools):
    (model := Model(shared_runtime(device="cpu")))(batches(0)[0]).backward()
    for norm in pools(2, "cpu").run(norms_gradients):
        torch.testing.assert_close(norm, model.blocks[0].first.weight.grad.norm(), **CLOSE)


def summed(ep_size):
    runtime = shared_runtime(device="cpu", ep_size=ep_size, expert_grads="sum")
    model = overlap.replicate(parallel(Model(runtime), mesh_of("cpu", tp=2)), runtime)
    return train(model, lambda x: x)


@pytest.mark.parametrize("ep_size", [1, 2])
def test_summed_gradients_count_a_shared_loss_once(pools, ep_size):
    for seen in pools(2, "cpu").run(summed, ep_size):
        torch.testing.assert_close(seen, alone("cpu"), **CLOSE)


def context_parallel(device, wrapper):
    runtime, mesh = shared_runtime(device=device), mesh_of(device, dp=2, cp=2)
    model = WRAPPERS[wrapper](Model(runtime, context=mesh["cp"]), runtime)
    return model, lambda x: rows_of(mesh)(x).chunk(2, 1)[mesh.get_local_rank("cp")]


def saved(device, wrapper, kind, folder):
    if kind == "context":
        model, mine = context_parallel(device, wrapper)
    else:
        runtime, mesh = shared_runtime(device=device), mesh_of(device, dp=2, tp=2)
        model = WRAPPERS[wrapper](parallel(Model(runtime), mesh["tp"], kind == "sequence"), runtime)
        mine = rows_of(mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    seen = train(model, mine, optimizer)
    overlap.save_checkpoint(folder, model, optimizer)
    onwards = train(model, mine, optimizer)
    overlap.load_checkpoint(folder, model, optimizer)
    torch.testing.assert_close(train(model, mine, optimizer), onwards, rtol=0, atol=0)
    return seen, onwards


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("tensor", marks=pytest.mark.quick(wrapper="ddp")),
        pytest.param("sequence", marks=pytest.mark.quick(device="cuda")),
        pytest.param("context", marks=pytest.mark.quick(wrapper="fsdp")),
    ],
)
def test_a_checkpoint_resumes_with_and_without_them(pools, device, tmp_path, wrapper, kind):
    results = pools(4, device).run(saved, device, wrapper, kind, tmp_path)
    model = Model(shared_runtime(device=device), seed=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    overlap.load_checkpoint(tmp_path, model, optimizer)
    want = alone(device), train(model, lambda x: x.to(device), optimizer)
    for result in results:
        torch.testing.assert_close(result, want, **CLOSE)


def own_mesh(wrapper, axes, options):
    mesh = mesh_of("cpu", **axes)
    with overlap.Runtime(device="cpu", mesh=mesh) as runtime:
        model, data = Model(runtime), [axis for axis in axes if axis != "tp"]
        if "tp" in axes:
            parallel(model, mesh["tp"])
        model = WRAPPERS[wrapper](model, runtime, **options)

        def mine(x):
            return functools.reduce(lambda x, axis: rows_of(mesh, axis)(x), data, x)

        block = unwrap(model).blocks[0]
        held = [p.to_local().numel() / p.numel() for p in (block.moe.experts.down_proj,)]
        held += [p.to_local().numel() / p.numel() for p in (block.out.weight,) if wrapper == "fsdp"]
        return train(model, mine), held


@pytest.mark.parametrize(
    ("wrapper", "axes", "options", "held"),
    [
        ("ddp", {"outer": 2, "ep": 1, "inner": 2}, {}, [1]),
        ("ddp", {"tp": 2, "ep": 2}, {}, [1 / 2]),
        ("fsdp", {"dp": 1, "ep": 2, "tp": 2}, {}, [1 / 4, 1 / 4]),
        ("fsdp", {"ep": 4}, {}, [1 / 4, 1 / 4]),
        ("fsdp", {"dp": 2, "ep": 2}, {"replicate_over": "dp"}, [1 / 2, 1 / 2]),
        ("fsdp", {"nodes": 2, "dp": 2, "ep": 1}, {"replicate_over": "nodes"}, [1 / 2, 1 / 2]),
        ("fsdp", {"dp": 2, "tp": 2, "ep": 1}, {"replicate_over": "dp"}, [1 / 2, 1 / 2]),
    ],
)
def test_a_mesh_of_any_axes(pools, wrapper, axes, options, held):
    for seen, share in pools(4, "cpu").run(own_mesh, wrapper, axes, options):
        torch.testing.assert_close(seen, alone("cpu"), **CLOSE)
        assert share == held


def converted(wrapper, folder):
    runtime, mesh = shared_runtime(device="cpu"), mesh_of("cpu", dp=2, tp=2)
    model = overlap.parallelize(stock("olmoe"), runtime)
    parallelize_module(model.lm_head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    model, text = WRAPPERS[wrapper](model, runtime), rows_of(mesh)(TEXT)
    model(text, labels=text).loss.backward()
    overlap.save_pretrained(unwrap(model), folder)
    return gradients(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_transformers_model(pools, tmp_path, wrapper):
    (reference := stock("olmoe"))(TEXT, labels=TEXT).loss.backward()
    for grads in pools(4, "cpu").run(converted, wrapper, tmp_path):
        assert_close(grads, gradients(reference))
    assert_close(weights(type(reference).from_pretrained(tmp_path)), weights(reference))


def mistakes():
    runtime, mesh = shared_runtime(device="cpu"), mesh_of("cpu", dp=2, tp=2)
    model = overlap.replicate(parallel(Model(runtime), mesh["tp"]), runtime)
    with pytest.raises(InputError, match="have different tokens"):
        model(batches(runtime.rank)[0])
    x = DTensor.from_local(torch.ones(4, 16), mesh)
    with pytest.raises(InputError, match="on a mesh of one axis"):
        unwrap(model).blocks[0].moe(x)
    with pytest.raises(InputError, match="x must be a plain tensor"):
        runtime.dispatch(x, x.long(), x, 4)
    with pytest.raises(ConfigError, match="replicate_over is 'ep'"):
        overlap.fully_shard(Model(runtime), runtime, replicate_over="ep")
    with pytest.raises(ConfigError, match="must be a named axis"):
        overlap.replicate(parallel(Model(runtime), init_device_mesh("cpu", (4,))), runtime)
    model = Model(runtime)
    for block, axis in zip(model.blocks, ("dp", "tp"), strict=True):
        parallelize_module(block.query, mesh[axis], ColwiseParallel())
    with pytest.raises(ConfigError, match="must share a mesh"):
        overlap.fully_shard(model, runtime)


def test_mistakes_are_named(pools):
    pools(4, "cpu").run(mistakes)
