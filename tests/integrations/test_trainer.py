"""`adapt_trainer`, against the stock trainers under accelerate's DDP on the same ranks."""

import functools
import os
from unittest import mock

import peft
import pytest
import torch
import transformers
from torch.distributed.fsdp import FSDPModule

import overlap
from overlap.errors import CheckpointError, ConfigError, InputError
from overlap.runtime.sharding import expert_modules, local
from overlap.schedulers.interleaver import Interleaver
from tests.integrations.families import TEXT, assert_close, stock
from tests.integrations.trainers import logged, make_trainer, rows, save_model, trained
from tests.ranks import shared_runtime

CPU = {"device": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def lora():
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return {"peft_config": config}


def train(trainer, **options):
    """How many backward passes went beside a forward pass."""
    with mock.patch.object(Interleaver, "run", autospec=True, side_effect=Interleaver.run) as pairs:
        trainer.train(**options)
    return pairs.call_count


def matches_stock(settings, kind, folder, out, adapted):
    def make(wrapper, **arguments):
        extras = lora() if adapted else {}
        return make_trainer(kind, folder, out / wrapper, wrapper, settings, extras, **arguments)

    reference = make("stock")
    reference.train()
    want, curves = trained(reference.model), logged(reference, "loss", "grad_norm")
    assert min(curves[1]) > reference.args.max_grad_norm
    for wrapper, other in (("ddp", "fsdp"), ("fsdp", "ddp")):
        ours = make(wrapper, save_strategy="steps", save_steps=3)
        assert train(ours) == 4
        assert isinstance(ours.model, FSDPModule) == (wrapper == "fsdp")
        assert_close(trained(ours.model), want)
        assert_close(logged(ours, "loss", "grad_norm"), curves)
        if kind == "dpo" and not adapted:
            weight = expert_modules(ours.ref_model)[0].down_proj
            assert local(weight).numel() < weight.numel()
            assert isinstance(ours.ref_model, FSDPModule) == (wrapper == "fsdp")

        resumed = make(other)
        assert train(resumed, resume_from_checkpoint=str(out / wrapper / "checkpoint-3")) == 1
        assert_close(trained(resumed.model), want)


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
@pytest.mark.quick(kind="sft")
def test_it_gives_stock_ddps_weights_also_after_a_resume(pools, device, folder, tmp_path, kind):
    pools(2, device).run(matches_stock, {"device": device}, kind, folder, tmp_path, False)


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
@pytest.mark.parametrize("ep_size", [2, 4])
@pytest.mark.slow
def test_so_it_does_on_four_ranks(pools, folder, tmp_path, kind, ep_size):
    settings = {**CPU, "ep_size": ep_size}
    pools(4, "cpu").run(matches_stock, settings, kind, folder, tmp_path, False)


@pytest.mark.parametrize("kind", ["sft", "dpo"])
@pytest.mark.quick(kind="dpo")
def test_so_it_does_with_lora_on_the_experts(pools, device, folder, tmp_path, kind):
    pools(2, device).run(matches_stock, {"device": device}, kind, folder, tmp_path, True)


def run(folder, out, wrapper, resume=None, **arguments):
    trainer = make_trainer("plain", folder, out, wrapper, CPU, **arguments)
    trainer.train(resume_from_checkpoint=resume and str(out / f"checkpoint-{resume}"))
    return trained(trainer.model)


def test_a_run_goes_from_a_stock_trainer_through_other_rank_counts(pools, folder, tmp_path):
    each = {"save_strategy": "steps", "save_steps": 1}
    want = run(folder, tmp_path, "stock", **each)
    pools(2, "cpu").run(run, folder, tmp_path, "fsdp", 1, **each)
    assert (tmp_path / "checkpoint-2" / "optimizer").is_dir()
    pools(4, "cpu").run(run, folder, tmp_path, "ddp", 2, **each)
    assert_close(run(folder, tmp_path, "ddp", 3), want)


class Outer(torch.nn.Module):
    """A model of the user's own, with tied weights."""

    def __init__(self, model):
        super().__init__()
        self.inner, model.lm_head.weight = model, model.get_input_embeddings().weight

    def forward(self, input_ids, labels, attention_mask=None):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def with_an_outer_module(base):
    class Wraps(base):
        def __init__(self, model, **arguments):
            super().__init__(Outer(model), **arguments)

    return Wraps


def resumes_exactly(folder, out, arguments):
    each = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, **arguments}
    want = run(folder, out, "fsdp", gradient_checkpointing=False, **each)
    got = run(folder, out, "fsdp", 1, gradient_checkpointing=False, **each)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize(
    "arguments",
    [{"bf16": True, "dtype": torch.bfloat16}, {"subclass": with_an_outer_module}],
    ids=["fp32 weights of a bf16 model", "a plain module"],
)
def test_a_resume_loses_nothing(pools, folder, tmp_path, arguments):
    pools(2, "cpu").run(resumes_exactly, folder, tmp_path, arguments)


def keeps_the_best(folder, out, wrapper, adapted):
    def make(wrapper):
        extras = {"eval_dataset": rows("sft", 7), **(lora() if adapted else {})}
        every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1}
        worst = {"metric_for_best_model": "loss", "greater_is_better": True, "save_steps": 1}
        more = {"max_steps": 2, "per_device_eval_batch_size": 2, "load_best_model_at_end": True}
        return make_trainer(
            "sft", folder, out / wrapper, wrapper, CPU, extras, **every, **worst, **more
        )

    reference, ours = make("stock"), make(wrapper)
    # A stock trainer that has evaluated goes on to train without DDP.
    assert_close(ours.evaluate()["eval_loss"], make("stock").evaluate()["eval_loss"])
    reference.train()
    ours.train()
    (losses,) = logged(ours, "eval_loss")
    assert_close([losses], logged(reference, "eval_loss"))
    assert ours.state.best_global_step == 1
    assert ours.evaluate()["eval_loss"] == pytest.approx(losses[0], abs=1e-5) != losses[1]

    ours.save_model(out / "final")
    assert transformers.AutoTokenizer.from_pretrained(out / "final")("w7").input_ids == [7]
    opened = transformers.AutoModelForCausalLM.from_pretrained(out / "final")
    assert_close(opened(TEXT).logits, ours.model(TEXT).logits)


@pytest.mark.parametrize(
    ("wrapper", "adapted"),
    [("ddp", False), pytest.param("fsdp", False, marks=pytest.mark.slow), ("fsdp", True)],
)
def test_it_evaluates_and_ends_on_the_best_model_which_transformers_opens(
    pools, folder, tmp_path, wrapper, adapted
):
    pools(2, "cpu").run(keeps_the_best, folder, tmp_path, wrapper, adapted)


def in_mixed_precision(settings, folder, out, wrapper):
    results, seen = [], set()
    dtype = torch.bfloat16 if wrapper == "fsdp" else torch.float32
    for mixed in (False, True):
        options = {"bf16": mixed, "dtype": dtype if mixed else torch.float32, "max_steps": 2}
        trainer = make_trainer("plain", folder, out, wrapper, settings, **options)
        trainer.model.lm_head.register_forward_hook(lambda *call: seen.add(call[2].dtype))
        trainer.train()
        assert {p.dtype for p in trainer.model.parameters()} == {torch.float32}
        assert (torch.bfloat16 in seen) == mixed
        results.append(logged(trainer, "loss"))
    torch.testing.assert_close(results[1], results[0], rtol=0.02, atol=0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(wrapper="fsdp")
def test_bf16_computes_in_bf16_on_weights_in_fp32(pools, device, folder, tmp_path, wrapper):
    pools(2, device).run(in_mixed_precision, {"device": device}, folder, tmp_path, wrapper)


def with_a_scaler(settings, folder, out):
    want = make_trainer("plain", folder, out, "ddp", settings, max_steps=2)
    want.train()
    ours = make_trainer("plain", folder, out, "ddp", settings, max_steps=2)
    accelerator = ours.accelerator
    accelerator.scaler = torch.amp.GradScaler(settings["device"], init_scale=1024)
    # On a CPU accelerate has no fp16, so the scaler is put in by hand.
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(ours.optimizer.optimizer)
    assert train(ours) == 2
    assert_close(logged(ours, "loss", "grad_norm"), logged(want, "loss", "grad_norm"))
    assert_close(trained(ours.model), trained(want.model))


def test_paired_losses_are_scaled_and_their_gradients_unscaled(pools, device, folder, tmp_path):
    pools(2, device).run(with_a_scaler, {"device": device}, folder, tmp_path)


def likes_low_words(completion_ids, **_):
    return [sum(token < 32 for token in ids) / len(ids) for ids in completion_ids]


def learns_a_reward(settings, folder, out, wrapper):
    options = {
        "per_device_train_batch_size": 8,
        "num_generations": 8,
        "max_completion_length": 4,
        "max_steps": 6,
        "learning_rate": 0.03,
        "adam_epsilon": 1e-8,
        "beta": 0.01,
        "sync_ref_model": True,
        "ref_model_sync_steps": 2,
    }
    extras = {"reward_funcs": likes_low_words}
    trainer = make_trainer("grpo", folder, out, wrapper, settings, extras, **options)
    before = trained(trainer.ref_model)
    assert train(trainer) == 6
    (rewards,) = logged(trainer, "reward")
    assert rewards[-1] > rewards[0] + 0.2, rewards
    name = "model.layers.0.mlp.experts.down_proj"
    assert not torch.equal(trained(trainer.ref_model)[name], before[name])


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(wrapper="fsdp")
def test_grpo_learns_a_reward(pools, device, folder, tmp_path, wrapper):
    pools(2, device).run(learns_a_reward, {"device": device}, folder, tmp_path, wrapper)


def precomputes(folder, out):
    results = []
    for wrapper in ("stock", "ddp"):
        options = {"precompute_ref_log_probs": True, "max_steps": 2}
        data = {"train_dataset": rows("dpo").load_from_disk(out / "rows")}
        trainer = make_trainer("dpo", folder, out, wrapper, CPU, data, **options)
        trainer.train()
        results.append(trained(trainer.model))
    assert_close(results[1], results[0])


def test_dpo_precomputes_its_reference(pools, folder, tmp_path):
    rows("dpo").save_to_disk(tmp_path / "rows")
    pools(2, "cpu").run(precomputes, folder, tmp_path)


def own_step(folder, out):
    seen = []

    def subclass(base):
        class Watchful(base):
            def training_step(self, model, *rest):
                loss = super().training_step(model, *rest)
                seen.append(self.model.lm_head.weight.grad is not None)
                return loss

            def save_model(self, *args, **kwargs):
                seen.append("saved")
                super().save_model(*args, **kwargs)

        return Watchful

    ours = make_trainer("plain", folder, out, "fsdp", CPU, subclass=subclass, max_steps=2)
    ours.optimizer = torch.optim.SGD(ours.model.parameters(), lr=0.1)
    with mock.patch("warnings.warn") as warn:
        assert train(ours) == 0
    told = any("Watchful has its own training_step" in str(call) for call in warn.call_args_list)
    assert told == ours.is_world_process_zero()
    ours.save_model()
    assert seen == [False, True, False, True, "saved"]  # FSDP2 reduces in an update's last step

    reference = make_trainer("plain", folder, out, "stock", CPU, max_steps=2)
    reference.optimizer = torch.optim.SGD(reference.model.parameters(), lr=0.1)
    reference.train()
    assert_close(trained(ours.model), trained(reference.model))


def test_a_subclass_keeps_its_methods_and_its_optimizer_and_is_told_it_is_not_paired(
    pools, folder, tmp_path
):
    pools(2, "cpu").run(own_step, folder, tmp_path)


def ragged(folder, out):
    results = []
    for wrapper in ("stock", "ddp"):  # seven micro-batches an epoch, three to an update
        options = {"gradient_accumulation_steps": 3, "max_steps": -1, "num_train_epochs": 2}
        data = {"train_dataset": rows("plain", 28)}
        trainer = make_trainer(
            "plain", folder, out, wrapper, CPU, data, gradient_checkpointing=False, **options
        )
        assert train(trainer) == (8 if wrapper == "ddp" else 0)
        results.append(trained(trainer.model))
    assert_close(results[1], results[0])


def test_an_epoch_may_end_inside_an_update(pools, folder, tmp_path):
    pools(2, "cpu").run(ragged, folder, tmp_path)


def with_lost_losses(base):
    class Lossy(base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
            return loss + torch.nan if inputs["input_ids"][0, 0] % 3 == 0 else loss

    return Lossy


def logs_past_nans(folder, out):
    curves = []
    for wrapper in ("stock", "ddp"):
        options = {"subclass": with_lost_losses, "max_steps": 2, "gradient_accumulation_steps": 4}
        trainer = make_trainer("plain", folder, out, wrapper, CPU, **options)
        trainer.train()
        curves.append(logged(trainer, "loss"))
    assert_close(*curves)


def test_a_loss_that_is_not_finite_costs_the_log_only_its_micro_batch(pools, folder, tmp_path):
    pools(2, "cpu").run(logs_past_nans, folder, tmp_path)


def refusals(folder, out):
    make = functools.partial(make_trainer, "plain", folder, out, "ddp", CPU)
    for word, arguments in {
        "auto_find_batch_size": {"auto_find_batch_size": True},
        "save_on_each_node": {"save_on_each_node": True},
        "needs bf16=True": {"fsdp": True, "bf16_full_eval": True},
        "only FSDP2": {"fsdp": True, "fsdp_config": {"version": 1}},
    }.items():
        with pytest.raises((ConfigError, ValueError), match=f"{word}|FSDP1"):
            make(**arguments)
    trainer = make()
    adapted, model, args = type(trainer), trainer.model, trainer.args
    with (
        mock.patch.object(args, "deepspeed", "zero.json"),
        pytest.raises(ConfigError, match="DeepSpeed"),
    ):
        adapted(model, args)
    for unconverted in (stock("olmoe"), str(folder)):
        with pytest.raises(ConfigError, match=r"overlap\.from_pretrained"):
            adapted(unconverted, args)
    with pytest.raises(ConfigError, match="pass it without"):
        adapted(overlap.replicate(model, shared_runtime(**CPU)), args)
    with pytest.raises(InputError, match="takes the class"):
        overlap.adapt_trainer(trainer)
    assert overlap.adapt_trainer(adapted) is adapted
    sharded = overlap.from_pretrained(
        folder, shared_runtime(**CPU), fully_shard=True, dtype=torch.bfloat16
    )
    with pytest.warns(UserWarning, match="trained in 16 bits"):
        adapted(sharded, make(fsdp=True, bf16=True).args)

    trainer = make(max_steps=1, save_strategy="steps", save_steps=1, save_only_model=True)
    trainer.train()
    os.makedirs(out / "checkpoint-1" / "optimizer_0", exist_ok=True)
    with pytest.raises(CheckpointError, match="accelerate's FSDP"):
        trainer.train(resume_from_checkpoint=True)


def test_what_is_not_supported_is_named(pools, folder, tmp_path):
    pools(2, "cpu").run(refusals, folder, tmp_path)


def refused(folder, out, kind, extras, arguments, words):
    with pytest.raises(ConfigError, match=words):
        make_trainer(kind, folder, out, "ddp", CPU, extras, **arguments).create_optimizer()


def test_transformers_adafactor_is_refused(pools, folder, tmp_path):
    arguments = {"optim": "adafactor"}
    pools(2, "cpu").run(refused, folder, tmp_path, "plain", {}, arguments, "torch.optim.Adafactor")


def test_continuous_batching_is_refused(pools, folder, tmp_path):
    extras, name = {"reward_funcs": likes_low_words}, "use_transformers_continuous_batching"
    pools(2, "cpu").run(refused, folder, tmp_path, "grpo", extras, {name: True}, name)
