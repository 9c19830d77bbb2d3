"""Megatron-Core's `MoELayer`, through `adapt_megatron` and through `deep_ep.install()`."""

import contextlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import overlap
from overlap.errors import ConfigError
from overlap.integrations.megatron.dispatcher import Dispatcher
from overlap.integrations.megatron.experts import parameters_of
from overlap.runtime.sharding import Sharded
from tests.integrations.megatron_layers import (
    batch,
    by_stack,
    config_of,
    layer_of,
    layout,
    results,
    worst_error,
)
from tests.ranks import Pool


def real(test):
    absent = importlib.util.find_spec("megatron") is None
    return pytest.mark.slow(pytest.mark.skipif(absent, reason="needs megatron-core")(test))


@pytest.fixture(scope="module")
def own_ranks():
    """Megatron keeps global state, which other tests' ranks must not get."""
    made = {}
    yield lambda size, device: made.setdefault((size, device), Pool(size, device))
    for pool in made.values():
        pool.stop()


VARIANTS = {
    "plain": {},
    "deepseek": {
        "moe_shared_expert_intermediate_size": 32,
        "moe_router_score_function": "sigmoid",
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "recompute_granularity": "selective",
        "recompute_modules": ["moe"],
    },
    "dropping": {"moe_expert_capacity_factor": 0.8},
    "biases": {"add_bias_linear": True, "activation_func": F.gelu},
}


def adapted(device, changes, **sizes):
    with layout(device, expert_model_parallel_size=2, **sizes):
        stock, ours = layer_of(device, **changes), layer_of(device, **changes)
        with overlap.adapt_megatron(ours, chunks=2) as runtime:
            error = worst_error(results(ours), results(stock))
            assert sum(runtime.counters.bytes_sent.values()) > 0
            (path,) = (Sharded.on(module).path.name for module in runtime.engine.modules)
    return error, path


@real
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_adapter_equals_the_all_to_all_dispatcher(own_ranks, device, variant):
    print("errors:", own_ranks(2, device).run(adapted, device, VARIANTS[variant]))


@real
def test_the_adapter_beside_tensor_parallelism(own_ranks):
    changes = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    own_ranks(2, "cpu").run(adapted, "cpu", changes, tensor_model_parallel_size=2)


def unmodified(device, backend, changes):
    with layout(device, expert_model_parallel_size=2) as state:
        from megatron.core.transformer.moe import fused_a2a

        if backend == "deepepv2" and not hasattr(fused_a2a, "ElasticBuffer"):
            return None
        flex = {"moe_token_dispatcher_type": "flex", "moe_flex_dispatcher_backend": backend}
        stock, ours = layer_of(device, **changes), layer_of(device, **flex, **changes)
        error = worst_error(results(ours), results(stock))
        with overlap.deep_ep.connect(state.get_expert_tensor_and_model_parallel_group()) as runtime:
            assert sum(runtime.counters.bytes_sent.values()) > 0
    return error


@real
@pytest.mark.parametrize("variant", ["plain", "deepseek", "dropping"])
@pytest.mark.parametrize("backend", ["deepep", "deepepv2"])
def test_the_flex_dispatcher_runs_on_our_deep_ep(own_ranks, device, backend, variant):
    errors = own_ranks(2, device).run(unmodified, device, backend, VARIANTS[variant])
    if None in errors:
        pytest.skip("this megatron-core has no such back end")
    print("errors:", errors)


def trained(layer):
    """Under Megatron's DDP and distributed optimizer: the gradients' norms, and the weights."""
    from megatron.core import distributed, optimizer

    overlapped = {"use_distributed_optimizer": True, "overlap_param_gather": True}
    settings = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True, **overlapped)
    model = distributed.DistributedDataParallel(layer.config, settings, layer)
    adam = optimizer.OptimizerConfig(lr=1e-2, adam_eps=1e-2, weight_decay=0.5, **overlapped)
    stepper, norms = optimizer.get_megatron_optimizer(adam, [model]), []
    for step in range(3):
        model.zero_grad_buffer()
        stepper.zero_grad()
        x, grad = batch(layer, step)
        model(x)[0].backward(grad)
        model.finish_grad_sync()
        norms.append(float(stepper.step()[1]))
    model.disable_forward_pre_hook()
    for kind in (
        "dp_reshardable",
        "fully_reshardable",
    ):  # it finds its states by the weights' entries
        metadata = {"distrib_optim_sharding_type": kind, "dp_cp_group": dist.group.WORLD}
        assert stepper.sharded_state_dict(
            layer.sharded_state_dict(metadata=metadata), metadata=metadata
        )
    return torch.tensor(norms), by_stack(layer, lambda parameter: parameter.detach().clone())


def train_both(device):
    with layout(device, expert_model_parallel_size=2):
        stock, ours = (layer_of(device, dtype=torch.float32) for _ in range(2))
        with overlap.adapt_megatron(ours):
            torch.testing.assert_close(trained(ours), trained(stock), rtol=1e-4, atol=1e-5)


@real
def test_training_with_two_copies_of_the_experts(own_ranks):
    own_ranks(4, "cpu").run(train_both, "cpu")


def gpt_loss(adapts):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    config = config_of("cpu", hidden_dropout=0, attention_dropout=0, init_method_std=0.05)
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(8, False), 64, 16)
    text = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(dist.get_rank()))
    with overlap.adapt_megatron(model) if adapts else contextlib.nullcontext():
        future = torch.ones(1, 1, 16, 16).triu(1).bool()
        loss = model(text, torch.arange(16).expand(2, -1), future, labels=text).mean()
        loss.backward()
        entries = model.sharded_state_dict().values()
    keys = {entry.key for entry in entries}
    return loss, model.embedding.word_embeddings.weight.grad, keys


def whole_model():
    with layout("cpu", expert_model_parallel_size=2):
        (*got, our_keys), (*want, keys) = gpt_loss(True), gpt_loss(False)
    torch.testing.assert_close(got, want)
    assert our_keys == keys


@real
def test_a_whole_model(own_ranks):
    own_ranks(2, "cpu").run(whole_model)


def saved_and_loaded(folder, adapts_saver, ep_sizes):
    """The weights of all ranks' experts, as they were saved and as they were loaded."""
    found = []
    for saves, ep_size in zip((True, False), ep_sizes, strict=True):
        with layout("cpu", expert_model_parallel_size=ep_size) as state:
            from megatron.core import dist_checkpointing

            layer = layer_of("cpu", seed=int(saves), add_bias_linear=True)
            if adapts_saver == saves:
                runtime = overlap.adapt_megatron(layer)
            metadata = {"dp_cp_group": state.get_data_parallel_group(with_context_parallel=True)}
            entries = layer.sharded_state_dict("mlp.", ((0, 0, 1),), metadata)
            if saves:
                dist_checkpointing.save(entries, str(folder))
            else:
                loaded = dist_checkpointing.load(entries, str(folder), strict="raise_all")
                layer.load_state_dict({k.removeprefix("mlp."): v for k, v in loaded.items()})
            parts, mine = [None] * ep_size, by_stack(layer, torch.Tensor.detach)
            dist.all_gather_object(parts, mine, state.get_expert_model_parallel_group())
            names = [name for name in mine if name.startswith("experts.")]
            found.append({name: torch.cat([part[name] for part in parts]) for name in names})
    runtime.close()
    assert len(found[0]) == 4
    torch.testing.assert_close(*found, rtol=0, atol=0)


@real
@pytest.mark.parametrize("adapts_saver", [True, False])
@pytest.mark.parametrize("ep_sizes", [(2, 1), (1, 2)])
def test_checkpoints_load_with_and_without_the_adapter(own_ranks, tmp_path, adapts_saver, ep_sizes):
    own_ranks(2, "cpu").run(saved_and_loaded, tmp_path, adapts_saver, ep_sizes)


def refusals():
    with layout("cpu", expert_model_parallel_size=2):
        good = layer_of("cpu")
        for change in ({"gated_linear_unit": False}, {"activation_func": torch.tanh}):
            with pytest.raises(ConfigError, match=f"{next(iter(change))} is"):
                overlap.adapt_megatron([good, layer_of("cpu", **change)])
        with pytest.raises(ConfigError, match="no MoELayer"):
            overlap.adapt_megatron(torch.nn.Linear(2, 2))
        with pytest.raises(ConfigError, match="expert_grads must be sum"):
            overlap.adapt_megatron(good, expert_grads="mean")
        with overlap.adapt_megatron(good) as runtime:
            assert overlap.adapt_megatron(layer_of("cpu")) is runtime
            with pytest.raises(ConfigError, match="adapted already"):
                overlap.adapt_megatron(good)


@real
def test_what_is_not_supported_is_named(own_ranks):
    own_ranks(2, "cpu").run(refusals)


def test_a_missing_package_is_named():
    with (
        mock.patch.dict(sys.modules, {"megatron.core": None}),
        pytest.raises(ConfigError, match="needs megatron-core"),
    ):
        overlap.adapt_megatron(torch.nn.Linear(2, 2))


def test_a_dropped_pick_is_no_pick_and_one_of_weight_zero_is():
    picked = torch.tensor([[1, 0, 0, 1], [0, 0, 1, 0]]).bool()
    probs = torch.tensor([[0.0, 0, 0, 1], [0, 0, 0.5, 0]])
    dispatcher = Dispatcher(top_k=2)
    x, weights = dispatcher.dispatch_preprocess(torch.ones(2, 1, 8), picked, probs)
    _, ids, weights = dispatcher.dispatch_postprocess(x, weights)
    picks = [
        dict(zip(*row, strict=True)) for row in zip(ids.tolist(), weights.tolist(), strict=True)
    ]
    assert picks == [{0: 0, 3: 1}, {2: 0.5, -1: 0}]


def test_transformer_engines_names_are_stacked_in_the_experts_order():
    experts = torch.nn.Module()
    experts.num_local_experts = 12
    for name in ("linear_fc1", "linear_fc2"):
        weights = {f"weight{number}": torch.full((2, 2), float(number)) for number in range(12)}
        experts.add_module(name, torch.nn.ParameterDict(weights))
    for parts in parameters_of(experts).values():
        assert [part[0, 0].item() for part in parts] == list(range(12))
    experts.linear_fc1["lora"] = torch.ones(2)
    with pytest.raises(ConfigError, match=r"linear_fc1\.lora"):
        parameters_of(experts)
