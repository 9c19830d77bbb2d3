"""Ranks with unequal numbers of batches, against one process."""

import copy

import peft
import pytest
import torch

import overlap
from overlap.errors import ConfigError, ExchangeError, InputError
from overlap.integrations.wrapped import unwrap
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import WRAPPERS, gradients, make
from tests.ranks import new_runtime, shared_runtime

#: How many rows of the text each rank takes.
COUNTS = [3, 0, 1, 2]


def evaluates(settings, wrapper):
    runtime = shared_runtime(**settings)
    reference = stock("qwen3_moe")
    model = WRAPPERS[wrapper](overlap.parallelize(stock("qwen3_moe"), runtime), runtime)
    rows, device = TEXT[: COUNTS[runtime.rank], None], runtime.device
    for _ in range(2):  # training goes on afterwards
        for one, text in ((reference, TEXT), (model, mine(TEXT, runtime))):
            one(text, labels=text).loss.backward()
        assert_close(gradients(model), gradients(reference))
        with torch.no_grad(), overlap.join(model):
            for row in rows:
                assert_close(model(row.to(device)).logits, reference(row).logits)
    with overlap.join(model):
        for row in TEXT[: 2 - runtime.rank % 2, None]:
            options = {"max_new_tokens": 2 + runtime.rank, "do_sample": False}
            got = unwrap(model).generate(row.to(device), **options)
            assert got.tolist() == reference.generate(row, **options).tolist()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize(("ranks", "ep_size"), [(2, 2), (4, 2)])
@pytest.mark.quick(ranks=2)
def test_ranks_evaluate_and_generate_as_much_as_each_has(pools, device, wrapper, ranks, ep_size):
    pools(ranks, device).run(evaluates, {"device": device, "ep_size": ep_size}, wrapper)


def our_layers(settings):
    runtime = shared_runtime(**settings)
    torch.manual_seed(0)
    layer = overlap.MoE(16, 8, 4, 2, runtime, shared_experts=1)
    other, x = copy.deepcopy(layer), torch.randn(300, 16, device=runtime.device)

    def calls():
        with torch.autocast(runtime.device.type, torch.bfloat16):
            cast = layer(x)
        return layer(x), cast, other(x[:5])

    with torch.inference_mode():
        want = calls()
        with overlap.join(layer, other):
            if runtime.rank == 1:
                torch.testing.assert_close(calls(), want, rtol=0.02, atol=0.01)


def test_several_models_shared_experts_and_autocast(on_ranks):
    on_ranks(2, our_layers)


def compiled(fullgraph):
    with new_runtime(device="cpu", timeout=20) as runtime, torch.no_grad():
        layer, x = overlap.MoE(16, 8, 4, 2, runtime), torch.randn(3, 16)
        runs = []

        def backend(graph, _):
            return lambda *inputs: runs.append(1) or graph(*inputs)

        model = torch.compile(layer, backend=backend, fullgraph=fullgraph)
        want, each = model(x), len(runs)
        with overlap.join(model):
            for _ in range(2 * runtime.rank):
                torch.testing.assert_close(model(x), want)
        assert each and len(runs) == each * (1 + 2 * runtime.rank)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_model_that_was_compiled_before(pools, fullgraph):
    pools(2, "cpu").run(compiled, fullgraph)


def switches():
    runtime = shared_runtime(device="cpu")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    reference = peft.get_peft_model(stock("qwen3_moe"), copy.deepcopy(config))
    model = peft.get_peft_model(overlap.parallelize(stock("qwen3_moe"), runtime), config)
    with torch.no_grad():
        with overlap.join(model):
            if runtime.rank == 0:
                assert_close(model(TEXT).logits, reference(TEXT).logits)
                with model.disable_adapter(), reference.disable_adapter():
                    assert_close(model(TEXT).logits, reference(TEXT).logits)
        assert_close(model(TEXT).logits, reference(TEXT).logits)
        model.merge_adapter()
        refused = pytest.raises(InputError, match="merged adapters")
        with overlap.join(model), model.disable_adapter(), refused:
            model(TEXT)


def test_a_serving_rank_switches_its_adapters_with_the_others(pools):
    pools(2, "cpu").run(switches)


def mistakes():
    runtime = shared_runtime(device="cpu")
    layer, x = overlap.MoE(16, 8, 4, 2, runtime), torch.randn(3, 16)
    for wrong, word in ((make(runtime, "none"), "of your own"), (torch.nn.Linear(1, 1), "experts")):
        with pytest.raises(ConfigError, match=word), overlap.join(wrong):
            pass
    with overlap.join(layer), pytest.raises(InputError, match="nested"), overlap.join(layer):
        pass

    with new_runtime(device="cpu") as runtime:
        layer = overlap.MoE(16, 8, 4, 2, runtime)
        raised = pytest.raises(ExchangeError if runtime.rank else InputError, match="no_grad")
        with raised, overlap.join(layer):
            if runtime.rank == 0:
                layer(x)
    with new_runtime(device="cpu") as runtime, torch.no_grad():
        given, other = (overlap.MoE(16, 8, 4, 2, runtime) for _ in range(2))
        with overlap.join(given), pytest.raises(InputError, match="was not given"):
            other(x)
    with new_runtime(device="cpu") as runtime, torch.no_grad():
        layers = [overlap.MoE(16, 8, 4, 2, runtime) for _ in range(2)]
        with pytest.raises(ExchangeError, match="out of step inside"), overlap.join(*layers):
            layers[runtime.rank](x)


def test_mistakes_are_named_on_every_rank(pools):
    pools(2, "cpu").run(mistakes)
