"""2 pipeline ranks x 2 expert ranks against one process."""

from unittest import mock

import pytest
import torch
from torch import nn

import overlap
from overlap.config import Config
from overlap.errors import CheckpointError, ConfigError
from overlap.experiments.train import Trainer
from overlap.schedulers import Interleaver
from tests.integrations.models import WRAPPERS, gradients
from tests.ranks import shared_runtime

MICROBATCHES = 6


class Block(nn.Module):
    def __init__(self, runtime):
        super().__init__()
        self.dense = nn.Linear(16, 16)
        self.moe = overlap.MoE(16, 8, 4, 2, runtime, shared_experts=1)

    def forward(self, x):
        return x + self.moe(self.dense(x))


def four_stages(runtime):
    torch.manual_seed(0)
    return [nn.Sequential(Block(runtime), Block(runtime)).to(runtime.device) for _ in range(4)]


def data(runtime):
    whole = torch.randn(2, 8 * MICROBATCHES, 16, generator=torch.Generator().manual_seed(0))
    return whole.to(runtime.device).chunk(runtime.engine.stage.size, 1)[runtime.engine.stage.rank]


def loads(stage):
    return [m.router.load.sum().item() for m in stage.modules() if isinstance(m, overlap.MoE)]


def pipelined(settings, wrapper):
    runtime = shared_runtime(**settings, pp_size=2, chunks=2)
    stages, numbers = four_stages(runtime), (runtime.pp_rank, 3 - runtime.pp_rank)
    mine = [WRAPPERS[wrapper](stages[number], runtime) for number in numbers]
    schedule = overlap.dualpipev(mine, runtime, MICROBATCHES, nn.functional.mse_loss)
    x, target = data(runtime)
    begin = runtime.transport.health.begin
    for step in range(2):
        losses = []
        with (
            mock.patch.object(
                Interleaver, "run", autospec=True, side_effect=Interleaver.run
            ) as pairs,
            mock.patch.object(runtime.transport.health, "begin", wraps=begin) as exchanges,
        ):
            nn.ModuleList(mine).zero_grad()
            if runtime.pp_rank == 0:
                schedule.step(x, target=target, losses=losses)
            else:
                schedule.step()
        assert loads(mine[0]) == [(step + 1) * len(x) * 2] * 2
    # Two passes for each of four layers: no backward has run twice.
    assert pairs.call_count > 0 and exchanges.call_count == MICROBATCHES * 4 * 2
    grads = dict(zip(numbers, map(gradients, mine), strict=True))
    norm = overlap.clip_grad_norm_(nn.ModuleList(mine).parameters(), 1e9)
    again = []
    with torch.no_grad():
        schedule.eval(*[x][runtime.pp_rank :], target=target, losses=again)
    torch.testing.assert_close(again, losses)
    return sum(loss.item() for loss in losses), grads, norm.cpu()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(settings="host", wrapper="fsdp")
def test_two_by_two_equal_one_process(on_ranks, device, wrapper):
    runtime = shared_runtime(device=device)
    model, (x, target) = nn.Sequential(*four_stages(runtime)), data(runtime)
    loss = nn.functional.mse_loss(model(x), target)
    loss.backward()
    expected, norm = list(map(gradients, model)), overlap.clip_grad_norm_(model.parameters(), 1e9)

    results = on_ranks(4, pipelined, wrapper)
    assert sum(result[0] for result in results) / (2 * MICROBATCHES) == pytest.approx(loss.item())
    for _, grads, their_norm in results:
        torch.testing.assert_close(grads, {n: expected[n] for n in grads}, rtol=1e-3, atol=1e-6)
        torch.testing.assert_close(their_norm, norm.cpu())


SMALL = {
    "model.layers": 4,
    "model.hidden_size": 32,
    "train.seq_len": 16,
    "train.global_batch": 8,
    "train.microbatches": 4,
    "train.save_every": 2,
    "router.bias_step": 0.01,
}


def train(folder, changes):
    config = Config().updated(SMALL | changes)
    trainer = Trainer(config, shared_runtime(device="cpu", pp_size=config.runtime.pp_size))
    if folder and folder.exists():
        trainer.resume(folder)
    return [value for step in trainer.run(folder) for value in (step.loss, step.grad_norm)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.quick(wrapper="fsdp")
def test_the_trainer_moves_between_a_pipeline_and_one_process(pools, tmp_path, wrapper):
    folder, pipeline = tmp_path / "saved", {"runtime.pp_size": 2, "train.wrapper": wrapper}
    curve = pools(4, "cpu").run(train, folder, pipeline | {"train.steps": 2})[0]
    curve += train(folder, {"train.steps": 4})
    curve += pools(4, "cpu").run(train, folder, pipeline | {"train.steps": 6})[3]
    alone = train(None, {"train.steps": 6, "train.microbatches": 1})
    assert curve == pytest.approx(alone, rel=1e-3)


def test_balance_losses_reach_every_stage(pools):
    changes = {"train.steps": 2, "router.balance_loss": 5.0}
    pipeline = pools(4, "cpu").run(train, None, changes | {"runtime.pp_size": 2})[0]
    assert pipeline == pytest.approx(pools(2, "cpu").run(train, None, changes)[0], rel=1e-3)
    assert pipeline != pytest.approx(train(None, {"train.steps": 2}), rel=1e-2)


def mistakes(folder):
    runtime = shared_runtime(device="cpu", pp_size=2)
    stages = four_stages(runtime)
    with pytest.raises(ConfigError, match="4 stages need at least 4 micro-batches, not 3"):
        overlap.dualpipev(stages[:2], runtime, 3, torch.dist)
    with pytest.raises(ConfigError, match="pp_size of at least 2"):
        overlap.dualpipev(stages[:2], shared_runtime(device="cpu"), 4, torch.dist)
    with (
        mock.patch("torch.distributed.pipelining.ScheduleDualPipeV", return_value=object()),
        pytest.raises(ConfigError, match="does not work on torch"),
    ):
        overlap.dualpipev(stages[:2], runtime, 4, torch.dist)
    with pytest.raises(CheckpointError, match=r"several pipeline ranks have model/0\.dense\.bias"):
        overlap.save_checkpoint(folder, stages[runtime.pp_rank])


def test_mistakes_are_named(pools, tmp_path):
    pools(4, "cpu").run(mistakes, tmp_path)
