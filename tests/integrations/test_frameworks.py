"""accelerate and Fabric on a wrapped model, against one process with the joined batch."""

import os
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import TorchElasticEnvironment
from safetensors.torch import load_file

import overlap
from overlap.errors import CheckpointError, ConfigError
from overlap.integrations.wrapped import unwrap
from tests.integrations.families import TEXT, assert_close, mine, stock
from tests.integrations.models import WRAPPERS, weights
from tests.ranks import shared_runtime

MICROBATCHES = [TEXT, TEXT.flip(1)]


def optimizing(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, foreach=True)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def alone(steps):
    model = stock("qwen3_moe")
    optimizer, schedule = optimizing(model)
    for _ in range(steps):
        for text in MICROBATCHES:
            (model(text, labels=text).loss / 2).backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


def converted(wrapper, device):
    runtime = shared_runtime(device=device)
    return WRAPPERS[wrapper](overlap.parallelize(stock("qwen3_moe"), runtime), runtime), runtime


def new_accelerator(device="cpu", **options):
    os.environ["OMP_NUM_THREADS"] = "1"  # or accelerate starts a thread for each core
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if device == "cuda" and "RANK" in os.environ:  # accelerate takes it for the shared GPU
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    return Accelerator(cpu=device == "cpu", step_scheduler_with_optimizer=False, **options)


def holds_only_its_own(model, runtime):
    """Whether the last backward pass has left a dense gradient unreduced."""
    grad = unwrap(model).lm_head.weight.grad
    if grad is None or runtime.world_size == 1:  # FSDP2 keeps it elsewhere
        return True
    return len(set(runtime.engine.group.gather(grad.sum().item(), "compare"))) > 1


def accelerated_step(folder, wrapper, resumes, device="cpu"):
    model, runtime = converted(wrapper, device)
    accelerator = new_accelerator(device, gradient_accumulation_steps=2)
    model, optimizer, schedule = accelerator.prepare(model, *optimizing(model))
    if resumes:
        accelerator.load_state(folder / "state")
    for text in MICROBATCHES:
        with accelerator.accumulate(model):
            accelerator.backward(model(mine(text, runtime), labels=mine(text, runtime)).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            else:
                assert holds_only_its_own(model, runtime)
            optimizer.step()
            optimizer.zero_grad()
    schedule.step()
    accelerator.save_state(folder / "state")
    accelerator.save_model(model, folder / "weights")
    for name, state in (("given", accelerator.get_state_dict(model)), ("own", None)):
        accelerator.unwrap_model(model).save_pretrained(
            folder / name, is_main_process=accelerator.is_main_process, state_dict=state
        )
    accelerator.wait_for_everyone()


def test_accelerate_accumulates_clips_saves_and_resumes(pools, device, tmp_path):
    accelerated_step(tmp_path, "ddp", False, device)  # which writes accelerate's own files
    for steps, (ranks, wrapper) in enumerate([(2, "ddp"), (2, "fsdp"), (4, "ddp")], 2):
        pools(ranks, device).run(accelerated_step, tmp_path, wrapper, True, device)
        want = weights(alone(steps))
        assert_close(load_file(tmp_path / "weights" / "model.safetensors"), want)
        for name in ("given", "own"):
            opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
            assert_close(weights(opened), want)


def new_fabric(device="cpu", **options):
    ranks = shared_runtime(device=device).world_size
    if ranks == 1:
        return Fabric(accelerator=device, devices=1, **options)
    with mock.patch.dict(os.environ, GROUP_RANK="0", LOCAL_WORLD_SIZE=str(ranks)):
        environment = TorchElasticEnvironment()
        fabric = Fabric(
            accelerator=device, strategy="ddp", devices=ranks, plugins=environment, **options
        )
        fabric.launch()
    return fabric


def fabric_step(before, after, wrapper):
    model, runtime = converted(wrapper, "cpu")
    fabric, (optimizer, schedule) = new_fabric(), optimizing(model)
    model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "steps": 0}
    if before:
        assert fabric.load(before, state) == {"note": "kept"}
    for last, text in enumerate(MICROBATCHES):
        with fabric.no_backward_sync(model, enabled=not last):
            fabric.backward(model(mine(text, runtime), labels=mine(text, runtime)).loss / 2)
        assert last or holds_only_its_own(model.module, runtime)
    fabric.clip_gradients(model, optimizer, max_norm=0.1)
    optimizer.step()
    schedule.step()
    state["steps"] += 1
    fabric.save(after, {**state, "note": "kept"})
    overlap.save_pretrained(model, f"{after}.pretrained")
    some = {"model": lambda name, _: "down_proj" in name}
    fabric.save(f"{after}.some", {"model": model}, filter=some)
    if after.is_dir():
        with pytest.raises(CheckpointError, match="in parts"):
            fabric.load(after)
        with pytest.raises(CheckpointError, match=r"models \['model'\].*has \['teacher'\]"):
            fabric.load(after, {"teacher": model})
        assert fabric.load(after, {"model": model}).keys() == {"schedule", "steps", "note"}
    return state["steps"], weights(model.module)


def test_fabric_accumulates_clips_saves_and_resumes(pools, tmp_path):
    fabric_step(None, tmp_path / "1", "ddp")  # which writes Fabric's own file
    for steps, (ranks, wrapper) in enumerate([(2, "ddp"), (2, "fsdp"), (1, "ddp")], 2):
        call = (tmp_path / str(steps - 1), tmp_path / str(steps), wrapper)
        got = fabric_step(*call) if ranks == 1 else pools(ranks, "cpu").run(fabric_step, *call)[1]
        want = weights(alone(steps))
        assert_close(got, (steps, want))
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"{steps}.pretrained")
        assert_close(weights(opened), want)
        some = torch.load(tmp_path / f"{steps}.some")["model"]
        some = {name.removeprefix("module."): value for name, value in some.items()}
        assert_close(some, {name: value for name, value in want.items() if "down_proj" in name})


def autocasts():
    for wrapper in ("ddp", "fsdp"):
        for prepare in (
            new_accelerator(mixed_precision="bf16").prepare,
            new_fabric(precision="bf16-mixed").setup,
        ):
            (model, runtime), seen = converted(wrapper, "cpu"), []
            head = unwrap(model).lm_head
            head.register_forward_hook(lambda *call, seen=seen: seen.append(call[2].dtype))
            assert prepare(model)(mine(TEXT, runtime)).logits.dtype == torch.float32
            assert seen == [torch.bfloat16]


def test_their_mixed_precision_applies(pools):
    pools(2, "cpu").run(autocasts)


def prepares_a_teacher():
    teacher = converted("none", "cpu")[0].requires_grad_(False)
    assert new_accelerator().prepare(teacher) is teacher


def test_a_frozen_model_needs_no_wrapper(pools):
    pools(2, "cpu").run(prepares_a_teacher)


def refusals():
    bare, _ = converted("none", "cpu")
    for prepare in (new_accelerator().prepare, new_fabric().setup):
        with pytest.raises(ConfigError, match=r"overlap\.replicate"):
            prepare(bare)
    model, _ = converted("ddp", "cpu")
    with pytest.raises(ConfigError, match='strategy="ddp"'):
        Fabric(accelerator="cpu", devices=1).setup(model)
    with mock.patch.object(Accelerator, "distributed_type", DistributedType.DEEPSPEED):
        accelerator = Accelerator.__new__(Accelerator)
        with pytest.raises(ConfigError, match="DeepSpeed"):
            accelerator.prepare(model)
    accelerator = new_accelerator()
    with (
        mock.patch.object(Accelerator, "num_processes", 1),
        pytest.raises(ConfigError, match="cpu=True"),
    ):
        accelerator.prepare(model)
    assert (
        type(accelerator.prepare(torch.nn.Linear(2, 2)))
        is torch.nn.parallel.DistributedDataParallel
    )


def test_what_they_cannot_take_is_named_and_other_models_are_left_alone(pools):
    pools(2, "cpu").run(refusals)
