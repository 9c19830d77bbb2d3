import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import overlap
from overlap.errors import ConfigError, InputError
from overlap.experiments.reference import worst_row
from overlap.runtime.sharding import local
from tests.cases import own_part
from tests.ranks import shared_runtime

DEEPSEEK = {"scores": "sigmoid", "scale": 2.5, "groups": 4, "top_groups": 2, "fp32_logits": True}


def layer_of(experts=4, top_k=2, settings=None, **options):
    torch.manual_seed(0)
    return overlap.MoE(
        16, 8, experts, top_k, shared_runtime(**settings or {"device": "cpu"}), **options
    )


def equals_deepseeks_block(settings):
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

    runtime = shared_runtime(**settings)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "n_routed_experts": 16}
    routing = {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
    torch.manual_seed(0)
    block = DeepseekV3MoE(DeepseekV3Config(**sizes, **routing, experts_implementation="eager"))
    for tensor in (*block.parameters(), block.gate.e_score_correction_bias):
        torch.nn.init.normal_(tensor, std=0.3)

    def as_ours(value):
        shared = block.shared_experts
        return {
            "router.weight": value(block.gate.weight),
            "experts.gate_up_proj": value(block.experts.gate_up_proj),
            "experts.down_proj": value(block.experts.down_proj),
            "shared_experts.gate_up_proj": torch.cat(
                [value(shared.gate_proj.weight), value(shared.up_proj.weight)]
            ),
            "shared_experts.down_proj": value(shared.down_proj.weight),
        }

    def part(name, tensor):
        return own_part(name, tensor, runtime) if name.startswith("experts") else tensor

    layer = layer_of(16, 4, settings, shared_experts=2, bias_step=0, **DEEPSEEK)
    layer.router.bias.copy_(block.gate.e_score_correction_bias)
    for name, value in as_ours(lambda p: p.data).items():
        local(layer.get_parameter(name).data).copy_(part(name, value))

    x = torch.randn(2, 30, 16, requires_grad=True)
    want = block(x)
    want.square().sum().backward()
    leaf = x.detach().to(runtime.device).requires_grad_()
    got = layer(leaf)
    got.square().sum().backward()
    pairs = [(got, want), (leaf.grad, x.grad)]
    pairs += [
        (local(layer.get_parameter(n).grad), part(n, g))
        for n, g in as_ours(lambda p: p.grad).items()
    ]
    assert max(worst_row(a.detach().cpu(), b.detach()) for a, b in pairs) < 1e-4


def test_deepseeks_settings_give_transformers_block(on_ranks):
    on_ranks(2, equals_deepseeks_block)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"mirror": 4}, {"gemm_tile": 128}], ids=str)
def test_the_shared_expert_in_bf16(settings):
    layer = overlap.MoE(
        256, 64, 8, 2, shared_runtime(**settings), shared_experts=2, dtype=torch.bfloat16
    )
    shared = layer.shared_experts
    x = torch.randn(500, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    picks = (torch.randint(8, (500, 2), device="cuda"), torch.zeros(500, 2, device="cuda"))
    gate, up = (x @ shared.gate_up_proj.T).chunk(2, 1)
    got, want = (
        layer.experts(x, *picks, shared=shared),
        (gate.sigmoid() * gate * up) @ shared.down_proj.T,
    )
    results = [
        [y.detach(), *torch.autograd.grad(y, [x, *shared.parameters()], x)] for y in (got, want)
    ]
    assert max(map(worst_row, *results)) < 0.04


def test_picks_stay_within_the_top_groups():
    ids, weights = layer_of(16, 4, **DEEPSEEK).router(torch.randn(200, 16))
    assert max(len(set(row)) for row in (ids // 4).tolist()) == 2
    torch.testing.assert_close(weights.sum(1), torch.full((200,), 2.5))


def test_padding_is_not_routed_counted_or_felt():
    layer = layer_of(shared_experts=1, balance_loss=0.1, settings={"device": "cpu", "mirror": 2})
    x, mask = torch.randn(3, 5, 16), torch.rand(3, 5) < 0.6

    def run(*arguments):
        y = layer(*arguments)
        loss = layer.balance_loss()
        grads = torch.autograd.grad(y.square().sum() + loss, list(layer.parameters()))
        return y, [loss, layer.router.last_load, *grads]

    (padded, *rest), (plain, *same) = (
        run(x.masked_fill(~mask[..., None], torch.nan), mask),
        run(x[mask]),
    )
    assert (padded[~mask] == 0).all()
    torch.testing.assert_close([padded[mask], rest], [plain, same])


@pytest.mark.parametrize("chunks", [1, 4])
def test_the_balance_loss_by_hand(chunks):
    layer = layer_of(2, 1, {"device": "cpu", "mirror": 2, "chunks": chunks}, balance_loss=0.5)
    layer.router.weight.data.copy_(torch.eye(2, 16))
    x = torch.zeros(4, 16)
    x[:, :2] = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.4, 0.6]]).log()
    layer(x)
    assert layer.balance_loss().item() == pytest.approx(0.5 * 2 * (0.75 * 0.7 + 0.25 * 0.3))
    with pytest.raises(InputError, match="once after each forward"):
        layer.balance_loss()


def bias_in_bf16():
    layer = layer_of(2, 1, bias_step=1e-3)
    layer.router.bias += 1.001
    layer.router.weight.data.copy_(torch.eye(2, 16))
    layer = layer.to(torch.bfloat16)
    optimizer = torch.optim.SGD(overlap.param_groups(layer), lr=0)

    def tokens(first, second):
        return torch.eye(2, 16).bfloat16().repeat_interleave(torch.tensor([first, second]), 0)

    # 257 against 256 in all, while rank 0 alone would move the bias the other way.
    rank = layer.experts.runtime.rank
    for counts in [(50, 100), (7, 56)] if rank == 0 else [(100, 0), (100, 100)]:
        layer(tokens(*counts)).sum().backward()
    with torch.no_grad():
        layer(tokens(0, 99))
    layer.eval()(tokens(0, 99)).sum().backward()
    assert layer.router.load.tolist() == [[57, 156], [200, 100]][rank]
    assert layer.router(tokens(1, 1))[1].dtype == layer.router.bias.dtype == torch.float32
    for _ in range(2):
        optimizer.step()
        assert layer.router.bias.tolist() == pytest.approx([1.000, 1.002], abs=1e-6)


def test_the_bias_moves_once_a_step_by_all_ranks_training_loads(pools):
    pools(2, "cpu").run(bias_in_bf16)


def recomputed(reentrant):
    layer = layer_of(shared_experts=1)
    layer.router.weight.data[1:3] = layer.router.weight.data[0]
    x, results = torch.randn(20, 16), []
    for run in (lambda x: checkpoint(layer, x, use_reentrant=reentrant), layer):
        leaf, layer.router.load = x.clone().requires_grad_(), None
        layer.zero_grad()
        run(leaf).square().sum().backward()
        results.append([leaf.grad, layer.router.load, *(local(p.grad) for p in layer.parameters())])
    assert all(map(torch.equal, *results))
    assert layer.router.load.sum() == 40


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_with_tied_scores_changes_nothing(pools, reentrant):
    pools(2, "cpu").run(recomputed, reentrant)


def test_a_balance_loss_that_cannot_train_is_refused():
    layer, x = layer_of(balance_loss=0.1), torch.randn(9, 16, requires_grad=True)
    checkpoint(layer, x, use_reentrant=False)
    copy.deepcopy(layer)
    layer.balance_loss().backward()
    assert layer.router.weight.grad.abs().sum() > 0
    checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(InputError, match="use_reentrant=False"):
        layer.balance_loss()


def compiled(device):
    layer = layer_of(settings={"device": device}, shared_experts=1, balance_loss=0.1, bias_step=0.1)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, device=device), layer)
    fast = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(overlap.param_groups(model), lr=0.1)
    for step in range(4):
        x, results = torch.randn(32, 16, device=device) + 3 * step, []
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            for run in (model, fast):
                model.zero_grad()
                (run(x).square().mean() + layer.balance_loss()).backward()
                results.append([local(p.grad) for p in model.parameters()])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
        assert layer.router.load.sum() == 2 * 64
        optimizer.step()


def test_a_compiled_model_does_not_recompile_as_routing_changes(pools, device):
    compiled(device)
    pools(2, device).run(compiled, device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "groups must divide"),
        ({"groups": 4, "top_groups": 1}, "must hold top_k"),
        ({"score": "sigmoid"}, "did you mean scores"),
        ({"shared_expert": 1}, "did you mean shared_experts"),
    ],
)
def test_wrong_router_settings_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        layer_of(**options)


@pytest.mark.parametrize("how", ["layer", "in two calls", "frozen router"])
def test_every_way_to_call_the_layer_counts_its_load_once(how):
    layer = overlap.MoE(8, 8, 4, 2, shared_runtime(device="cpu"), bias_step=0.1)
    layer.router.requires_grad_(how != "frozen router")
    x = torch.randn(15, 8)
    (layer.experts(x, *layer.router(x)) if how == "in two calls" else layer(x)).sum().backward()
    assert layer.router.load.sum() == 30
    torch.optim.SGD(layer.parameters(), lr=0).step()
    assert layer.router.bias.abs().tolist() == pytest.approx([0.1] * 4)
