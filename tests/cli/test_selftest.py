"""`overlap selftest`: its soak finds wrong rows, and its report outlasts what goes wrong."""

import os
from unittest import mock

import pytest
import torch.distributed as dist
import typer

from overlap.a2a.ops import Reference
from overlap.cli.selftest import selftest
from overlap.experiments.selftest import steps
from overlap.experiments.selftest.soak import Soak
from tests.ranks import new_runtime

BRIEF = ["bench.rounds=1", "bench.seconds=0"]


def soaked(settings):
    with new_runtime(**settings) as runtime:
        return Soak(runtime).wrong_rows(12)


def test_a_soak_is_exact(on_ranks):
    assert on_ranks(2, soaked) == [0, 0]


def spoiling(call):
    """In one combine of rank 1, the first token's sum is off by one in one channel."""
    combine, calls = Reference.combine, iter(range(10**6))

    def spoil(sums):
        if dist.get_rank() == 1 and len(sums) and next(calls) == call:
            sums.x[0, 5] += 1

    def faulty(self, plan, stream, handshake, job, sums, *rest):
        combine(self, plan, stream, handshake, job, sums, *rest)
        plan.call(stream, spoil, sums)

    return mock.patch.object(Reference, "combine", faulty)


def soaked_with_a_fault(call):
    with spoiling(call):
        return soaked({"device": "cpu", "transport": "peer", "chunks": 1})


@pytest.mark.parametrize("call", [0, 3], ids=["forward", "backward"])
def test_it_finds_one_wrong_number(pools, call):
    assert pools(2, "cpu").run(soaked_with_a_fault, call) == [0, 1]


def soaked_with_swapped_experts():
    with new_runtime(device="cpu") as runtime:
        soak = Soak(runtime)
        soak._down = soak._down.detach().flip(0).requires_grad_()
        return soak.wrong_rows(3)


def test_it_finds_rows_that_went_to_the_wrong_expert(pools):
    assert all(pools(2, "cpu").run(soaked_with_swapped_experts))


def status_of(folder, *settings):
    with mock.patch.dict(os.environ):
        try:
            selftest([*BRIEF, *settings], out=folder, rounds=4)
        except typer.Exit as stop:
            return stop.exit_code
    return 0


def lines_of(folder, *topics):
    lines = (folder / "selftest.txt").read_text().splitlines()
    return [line for line in lines if line[8:].startswith(topics)], lines[-1]


@pytest.mark.parametrize(("size", "ways"), [(2, 6), pytest.param(4, 7, marks=pytest.mark.slow)])
def test_it_tries_every_way_and_writes_one_report(pools, device, tmp_path, size, ways):
    settings = (f"runtime.device={device}", "runtime.ranks_per_node=2")
    assert pools(size, device).run(status_of, tmp_path, *settings) == [0] * size
    soaks, last = lines_of(tmp_path, "soak, ")
    assert len(soaks) == ways and last == "No problems"
    assert all("4 rounds exact" in line for line in soaks[:6])
    report = (tmp_path / "selftest.txt").read_text()
    assert all(text in report for text in ("versions:", "Transfers alone", "speed-up over serial"))


def status_with_mishaps(folder):
    """The first way is refused, the second has a wrong row, and in the third rank 1 raises."""
    ways = [{"transport": "collective", "mover": "copy_engines"}, *[{"transport": "peer"}] * 3]
    soak, outcomes = Soak.wrong_rows, iter([7, None, 0])

    def wrong_rows(self, rounds):
        if (planted := next(outcomes)) is None and dist.get_rank() == 1:
            raise RuntimeError("its GPU fell off the bus")
        return soak(self, rounds) + (planted or 0) * dist.get_rank()

    with mock.patch.object(steps, "_WAYS", ways), mock.patch.object(Soak, "wrong_rows", wrong_rows):
        return status_of(folder, "runtime.device=cpu")


def test_it_reports_each_mishap_and_goes_on(pools, tmp_path):
    assert pools(2, "cpu").run(status_with_mishaps, tmp_path)[0] == 1
    (refused, wrong, raised, fine, step), last = lines_of(tmp_path, "soak, ", "step, ")
    assert refused.startswith("note") and "cannot run here: mover" in refused
    assert wrong.startswith("PROBLEM") and "7 wrong rows on rank 1" in wrong
    assert raised.startswith("PROBLEM") and "rank 1" in raised and "fell off the bus" in raised
    assert fine.startswith("ok") and step.startswith("ok") and last == "2 problems"


@pytest.mark.parametrize(
    ("arguments", "message"), [((), "needs several ranks"), (("runtime.mirror=4",), "real ranks")]
)
def test_one_process_is_refused(overlap_command, arguments, message):
    status, _, errors = overlap_command("selftest", *arguments)
    assert status == 2 and message in errors
