"""The layer's results, on every transport."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.errors import ConfigError, InputError
from overlap.experiments.reference import worst_row
from tests.cases import TOLERANCE, Case, assert_matches, build, expected, forward, matches
from tests.ranks import new_runtime, shared_runtime

UNEVEN_EXPERTS = ((1,),) + ((2,),) * 63 + ((3,),) * 129

CASES = {
    "plain": Case(),
    "own router": Case(experts=8, picks="router", dtype=torch.float32),
    "one rank has no tokens": Case(tokens=(0, 8)),
    "no tokens at all": Case(tokens=(0, 0)),
    "no tokens, own router": Case(tokens=(0, 8), experts=8, picks="router", dtype=torch.float32),
    "all picks on rank 0": Case(picks=((0, 1),)),
    "1 token in 4 chunks": Case(tokens=(1, 1)),
    "hidden 7": Case(hidden=7, intermediate=5),
    "hidden 7 in fp32": Case(hidden=7, intermediate=5, dtype=torch.float32),
    "hidden 2880": Case(hidden=2880),
    "top-1": Case(top_k=1),
    "top-all": Case(top_k=4),
    "top-40": Case(experts=40, top_k=40),
    "0, 1, 63 and 129 rows": Case(tokens=(193, 0), top_k=1, picks=UNEVEN_EXPERTS),
    "fp16": Case(dtype=torch.float16),
    "bf16": Case(dtype=torch.bfloat16),
    "autocast": Case(dtype=torch.bfloat16, autocast=True),
    "views": Case(views=True),
    "odd ids": Case(picks=((-1, -1), (2, -1), (1, 1), (0, 3))),
    "odd ids in int32": Case(picks=((-1, -1), (2, -1), (1, 1)), id_dtype=torch.int32),
    "no picks at all": Case(picks=((-1, -1),)),
    "gelu and biases": Case(activation="gelu", bias=True),
    "several pieces a chunk": Case(tokens=(1500, 700), hidden=2048, intermediate=8),
}


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_the_reference(on_ranks, name):
    on_ranks(2, matches, CASES[name])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mirror", [{}, {"mirror": 4}, {"mirror": 2, "transport": "peer"}], ids=str)
def test_one_process_matches_the_reference(device, mirror, name):
    matches({"device": device, **mirror}, CASES[name])


@pytest.mark.parametrize("more", [{"schedule": "serial"}, {"chunks": 3, "expert_grads": "sum"}])
def test_other_settings_match(on_ranks, more):
    on_ranks(2, matches, Case(tokens=(37, 11)), **more)


def test_a_call_of_many_pieces_matches(device):
    case = Case(tokens=(1203,), hidden=2048, intermediate=8)
    for settings in ({"mirror": 2, "chunks": 2}, {"kernels": "portable"}):
        matches({"device": device, **settings}, replace(case, picks=((0, 3), (-1, -1), (2, 3))))


def test_four_ranks_match(on_ranks):
    on_ranks(4, matches, Case(tokens=(33, 0, 300, 7), experts=8, top_k=3))


def test_three_ranks_match(pools):
    case = Case(tokens=(9, 20, 4), experts=6, top_k=3)
    for transport in ("host", "collective"):
        pools(3, "cpu").run(matches, {"device": "cpu", "transport": transport}, case)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("name", ["plain", "hidden 2880", "odd ids", "several pieces a chunk"])
def test_portable_kernels_match(pools, transport, name):
    settings = {"device": "cuda", "transport": transport, "kernels": "portable"}
    assert pools(2, "cuda").run(matches, settings, CASES[name]) == ["portable"] * 2


@pytest.mark.gpu
def test_gpus_without_our_kernels_match(pools):
    pools(2, "cuda").run(matches, {"device": "cuda", "kernels": "torch"})


def ragged(settings):
    with new_runtime(**settings) as runtime:
        for tokens in ((5, 4095), (4097, 3)):
            case = Case(tokens=tokens, hidden=256).on(runtime)
            assert_matches(forward(case, build(case, runtime))(), case, runtime)


def test_ragged_ranks_grow_their_buffers_together(on_ranks):
    on_ranks(2, ragged)


def bad_id(settings, bad):
    runtime = shared_runtime(**settings)
    case = Case().on(runtime)
    x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
    if runtime.rank == runtime.world_size - 1:
        ids[3] = torch.tensor([0, bad])
    with pytest.raises(InputError, match=f"expert id {bad} on rank {runtime.world_size - 1} "):
        build(case, runtime).experts(x, ids, weights)
    matches(settings)


@pytest.mark.parametrize("bad", [4, -2, 2**32 + 1])
def test_a_bad_id_is_an_error_on_every_rank(on_ranks, bad):
    on_ranks(2, bad_id, bad)


def test_a_bad_id_is_an_error_on_a_single_rank(device):
    bad_id({"device": device}, 4)


def nan_token(settings):
    runtime = shared_runtime(**settings)
    case = Case().on(runtime)
    x, ids, weights, _ = (part.to(runtime.device) for part in case.inputs(runtime.rank))
    layer = build(case, runtime)
    for run in (lambda x: layer.experts(x, ids, weights), layer):
        spoiled = x.clone()
        spoiled[2] = torch.nan
        clean, y, others = run(x), run(spoiled), torch.arange(8) != 2
        assert y[2].isnan().all()
        assert worst_row(y[others].detach(), clean[others].detach()) < 1e-6


def test_a_nan_token_leaves_the_others_alone(on_ranks):
    on_ranks(2, nan_token)


def unwritten_padding(settings):
    runtime = shared_runtime(**settings)
    case = Case(tokens=(8, 0), top_k=1, picks=((0,),) * 3 + ((2,),) * 5).on(runtime)
    layer = build(case, runtime)
    spoiled = torch.full((64, 64), torch.nan, dtype=case.dtype, device=runtime.device)
    every = torch.arange(64, device=runtime.device)[:, None] % 4
    layer.experts(spoiled, every, spoiled[:, :1]).backward(spoiled)
    # In this mode PyTorch fills all new tensors with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        steps = [forward(case, layer)() for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    for results in steps:
        assert_matches(results, case, runtime)


def test_nan_in_unwritten_memory_does_no_harm(on_ranks):
    on_ranks(2, unwritten_padding)


def two_layers(settings):
    runtime = shared_runtime(**settings)
    cases = [Case(tokens=(9 + 20 * n, 12), seed=n).on(runtime) for n in range(2)]
    layers = [build(case, runtime) for case in cases]
    for order in ((0, 1), (1, 0)):
        backwards = list(map(forward, cases, layers))
        results = {n: backwards[n]() for n in order}
        for n, case in enumerate(cases):
            assert_matches(results[n], case, runtime)


def test_two_layers_share_the_buffers_in_either_order(on_ranks):
    on_ranks(2, two_layers)


def frozen_and_recomputed(settings):
    runtime = shared_runtime(**settings)
    case = Case().on(runtime)
    layer, want = build(case, runtime).requires_grad_(False), expected(case, runtime)
    x, ids, weights, grad = (part.to(runtime.device) for part in case.inputs(runtime.rank))
    for reentrant in (False, True):
        leaf = x.clone().requires_grad_()
        checkpoint(layer.experts, leaf, ids, weights, use_reentrant=reentrant).backward(grad)
        assert worst_row(leaf.grad.cpu(), want["x"]) < TOLERANCE[case.dtype]
    assert layer.experts.down_proj.grad is None


def test_frozen_experts_under_activation_checkpointing(on_ranks):
    on_ranks(2, frozen_and_recomputed)


@pytest.mark.parametrize("transport", ["peer", "host"])
def test_training_after_inference(device, transport):
    with new_runtime(device=device, mirror=2, transport=transport) as runtime:
        case = Case(tokens=(3000,), hidden=256, bias=True).on(runtime)
        layer = build(case, runtime)
        with torch.inference_mode():
            layer(case.inputs(0)[0].to(runtime.device))
        assert_matches(forward(case, layer)(), case, runtime)


def global_weights():
    torch.manual_seed(7)
    layer = overlap.MoE(16, 8, 4, 2, shared_runtime(device="cpu"))
    state = layer.state_dict()
    for name, tensor in state.items():
        if isinstance(tensor, DTensor):
            assert tensor.placements == (Shard(0),)
            assert tensor.device_mesh.mesh_dim_names == ("ep",)
            state[name] = tensor.full_tensor()
    return state


def test_one_seed_gives_the_same_weights_on_any_number_of_ranks(pools):
    alone = global_weights()
    shapes = {name: tuple(tensor.shape) for name, tensor in alone.items()}
    assert shapes == {
        "router.weight": (4, 16),
        "experts.gate_up_proj": (4, 16, 16),
        "experts.down_proj": (4, 16, 8),
    }
    assert not torch.equal(alone["experts.down_proj"][0], alone["experts.down_proj"][1])
    for size in (2, 4):
        torch.testing.assert_close(
            pools(size, "cpu").run(global_weights)[-1], alone, rtol=0, atol=0
        )


def six_experts():
    with pytest.raises(ConfigError, match=r"6 experts .* 4 ranks"):
        overlap.MoE(16, 8, 6, 2, shared_runtime(device="cpu"))


def test_experts_must_divide(pools):
    pools(4, "cpu").run(six_experts)


def test_any_leading_shape_and_copies():
    layer = overlap.MoE(16, 8, 4, 2, shared_runtime(device="cpu"))
    x = torch.randn(2, 3, 16)
    assert torch.equal(layer(x), copy.deepcopy(layer)(x.view(6, 16)).view(2, 3, 16))
    torch.testing.assert_close(layer(x[0, 0]), layer(x)[0, 0])


def test_float64_on_the_cpu():
    matches({"device": "cpu", "mirror": 2}, Case(dtype=torch.float64, picks="router"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(3, 15)}, r"x must be \[..., 16\], not \[3, 15\]"),
        ({"x": torch.zeros(1, 3, 16)}, r"\[rows, hidden\]"),
        ({"x": torch.zeros(3, 16).half()}, "use autocast"),
        ({"x": torch.zeros(3, 16, device="meta")}, "runtime's device"),
        ({"topk_ids": torch.zeros(3, 2)}, "must be integers"),
        ({"topk_ids": torch.zeros(2, 2).long()}, r"topk_ids must be \[3, top_k\]"),
        ({"topk_weights": torch.zeros(3, 1)}, "same number of picks"),
        ({"topk_weights": torch.zeros(3, 2).long()}, "must be floats"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    layer = overlap.MoE(16, 8, 4, 2, shared_runtime(device="cpu"))
    ids, weights = torch.zeros(3, 2).long(), torch.ones(3, 2)
    with pytest.raises(InputError, match=message):
        layer.experts(
            **{"x": torch.zeros(3, 16), "topk_ids": ids, "topk_weights": weights, **change}
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"top_k": 5}, "only 4 experts"),
        ({"hidden_size": 0}, "at least 1"),
        ({"activation": "gelo"}, "mean gelu"),
    ],
)
def test_wrong_sizes_are_named(change, message):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_experts": 4, "top_k": 2, **change}
    with pytest.raises(ConfigError, match=message):
        overlap.MoE(**sizes, runtime=shared_runtime(device="cpu"))
