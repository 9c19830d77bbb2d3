"""PyTorch's own optimizers and tools on spread experts, against one process."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import overlap
from overlap.errors import ConfigError
from overlap.integrations.wrapped import unwrap
from overlap.runtime.sharding import local
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import WRAPPERS, weights
from tests.ranks import shared_runtime

LAYOUTS = [(2, 2, "ddp"), (2, 2, "fsdp"), (4, 2, "fsdp")]
#: A large eps, or rounding would decide the sign of a step.
OPTIMIZERS = {
    "foreach": lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-3, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, lr=0.01, eps=1e-3, fused=True),
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=True),
}


def pair(settings, wrapper):
    """The stock model with the whole batch, and ours with this rank's part."""
    runtime = shared_runtime(**settings)
    ours = WRAPPERS[wrapper](overlap.parallelize(stock("qwen3_moe"), runtime), runtime)
    return (stock("qwen3_moe"), TEXT), (ours, mine(TEXT, runtime))


def clipped_steps(settings, wrapper):
    for kind, norm_type in (("foreach", 2), ("fused", torch.inf), ("sgd", 1)):
        results = []
        for model, text in pair(settings, wrapper):
            optimizer, norms = OPTIMIZERS[kind](model.parameters()), []
            for _ in range(2):
                model(text, labels=text).loss.backward()
                grads = [p.grad for p in model.parameters()]
                norms.append(torch.nn.utils.get_total_norm(grads, norm_type))
                norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type))
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.05, foreach=True)
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            assert min(norms) > 0.1
            results.append((norms, weights(model)))
        assert_close(results[1], results[0])


@pytest.mark.parametrize(("ranks", "ep_size", "wrapper"), LAYOUTS)
@pytest.mark.quick(ranks=2)
def test_stock_optimizers_and_clipping_give_one_process_result(
    pools, device, ranks, ep_size, wrapper
):
    pools(ranks, device).run(clipped_steps, {"device": device, "ep_size": ep_size}, wrapper)


def scaled_steps(settings, wrapper):
    for kind in ("foreach", "fused"):
        results = []
        for model, text in pair(settings, wrapper):
            optimizer = OPTIMIZERS[kind](model.parameters())
            scaler = torch.amp.GradScaler(text.device.type, init_scale=1024)
            for overflows in (False, True, False):
                scaler.scale(model(text, labels=text).loss).backward()
                if overflows and (text is TEXT or torch.distributed.get_rank() == 1):
                    experts = unwrap(model).model.layers[0].mlp.experts
                    local(experts.down_proj.grad)[0, 0, 0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
            assert scaler.get_scale() == 512
            results.append(weights(model))
        assert_close(results[1], results[0])


@pytest.mark.parametrize(("ranks", "ep_size", "wrapper"), LAYOUTS)
@pytest.mark.quick(wrapper="ddp")
def test_an_overflow_in_one_ranks_experts_makes_all_skip_the_step(
    pools, device, ranks, ep_size, wrapper
):
    pools(ranks, device).run(scaled_steps, {"device": device, "ep_size": ep_size}, wrapper)


def averaged(settings, wrapper):
    runtime = shared_runtime(**settings)
    for options in ({}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5)}):
        results = []
        for model, text in pair(settings, "none"):
            average = AveragedModel(model, **options)
            if text is not TEXT:
                model = WRAPPERS[wrapper](model, runtime)
            if text is not TEXT and wrapper == "fsdp":
                overlap.fully_shard(average.module, runtime)
                with pytest.raises(ConfigError, match="before the line"):
                    AveragedModel(model)
            optimizer = OPTIMIZERS["sgd"](model.parameters())
            for _ in range(3):
                model(text, labels=text).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                average.update_parameters(unwrap(model))
            results.append((weights(average), average(TEXT.to(text.device)).logits))
        assert_close(results[1], results[0])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_an_averaged_model(pools, device, wrapper):
    pools(2, device).run(averaged, {"device": device}, wrapper)


def eight_bits(settings, wrapper, folder):
    from torchao.optim import AdamW8bit

    def trained(model, text, optimizer=None):
        optimizer = optimizer or AdamW8bit(model.parameters(), lr=0.01, eps=1e-3)
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer

    with torch.compiler.set_stance("force_eager" if settings["device"] == "cpu" else "default"):
        reference, ours = pair(settings, wrapper)
        trained(*reference, trained(*reference))
        optimizer = trained(*ours)
        assert "8bit" in str([type(local(state["exp_avg"])) for state in optimizer.state.values()])
        overlap.save_checkpoint(folder, ours[0], optimizer)
        _, resumed = pair(settings, wrapper)
        again = AdamW8bit(resumed[0].parameters(), lr=0.01, eps=1e-3)
        overlap.load_checkpoint(folder, resumed[0], again)
        trained(*ours, optimizer)
        trained(*resumed, again)
    assert_close(weights(resumed[0]), weights(ours[0]))
    # A tenth of a step: torchao leaves a rank's small parts unquantised.
    torch.testing.assert_close(weights(ours[0]), weights(reference[0]), rtol=0, atol=1e-3)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(wrapper="fsdp")
def test_torchaos_8_bit_adamw_trains_and_resumes(pools, device, tmp_path, wrapper):
    pools(2, device).run(eight_bits, {"device": device}, wrapper, tmp_path)


def bitsandbytes_step():
    from bitsandbytes.optim import AdamW8bit

    _, (model, text) = pair({"device": "cpu"}, "ddp")
    before = weights(model)
    model(text, labels=text).loss.backward()
    with pytest.raises(ConfigError, match=r"torchao\.optim\.AdamW8bit"):
        AdamW8bit(model.parameters()).step()
    assert_close(weights(model), before)
    AdamW8bit(unwrap(model).lm_head.parameters()).step()
    assert not torch.equal(weights(model)["lm_head.weight"], before["lm_head.weight"])


def test_bitsandbytes_is_refused_for_the_experts_alone(pools):
    pytest.importorskip("bitsandbytes")
    pools(2, "cpu").run(bitsandbytes_step)
