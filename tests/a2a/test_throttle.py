"""A mirror's link, slowed to a rate."""

import time
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import Format, Rows, Throttle, throttle
from overlap.a2a.ops import NO_HANDSHAKE, Kernels, Transfer, reference
from overlap.cuda import Stream, at_once
from overlap.errors import ConfigError
from overlap.experiments.bench.timing import captured
from tests import cases
from tests.ranks import new_runtime


@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("mover", ["sms", "copy_engines"])
def test_every_byte_is_charged_and_results_stay_right(transport, mover):
    settings = {"device": "cpu", "mirror": 4, "transport": transport, "link_gb_s": 1}
    with (
        new_runtime(**settings, mover=mover) as runtime,
        mock.patch.object(throttle, "time", **{"monotonic.return_value": 0}) as clock,
        mock.patch.object(reference, "time", clock),
    ):
        case = cases.Case(tokens=(9,), experts=8).on(runtime)
        cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
        sent = runtime.counters.bytes_sent["node"]
    charged = 1e9 * sum(call.args[0] for call in clock.sleep.call_args_list)
    assert charged == pytest.approx(sent * (2 if transport == "host" else 1))


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("in_a_graph", [False, True])
def test_a_step_is_never_faster_than_its_link(transport, in_a_graph):
    """Each token has two experts on the one other rank, so all 256 rows of 512 bytes cross."""
    settings = {"mirror": 2, "transport": transport, "link_gb_s": 0.01, "capacity_factor": 2}
    with new_runtime(**settings) as runtime:
        experts = overlap.MoE(256, 64, 4, 2, runtime, dtype=torch.bfloat16).experts
        x, ids = torch.randn(256, 256).bfloat16().cuda(), torch.tensor([[2, 3]] * 256).cuda()
        weights = torch.ones(256, 2).cuda()

        def step():
            return [experts(x, ids, weights).detach()]

        step()
        run = captured(step, runtime) if in_a_graph else step
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
    assert start.elapsed_time(end) > 2 * 256 * 512 / 0.01e6


@pytest.mark.gpu
def test_rows_leave_one_by_one():
    """During a slowed copy to host memory, the host sees its first rows and not its last."""
    device, row = torch.device("cuda", 0), Format(torch.float32, 1024, 1)
    source, target = torch.ones(1000, 1024, device=device), torch.zeros(1000, 1024).pin_memory()
    starts, job = torch.tensor([0, 1000], device=device).int(), Transfer(row, 1000, gb_s=0.002)
    with at_once(device) as plan:
        Kernels(hopper=False).copy(
            plan, Stream.of_caller(device), NO_HANDSHAKE, job, Rows(source), Rows(target), starts
        )
    deadline = time.monotonic() + 30
    while not target[100].all() and time.monotonic() < deadline:
        pass
    last_has_come = bool(target[-1].any())
    torch.cuda.synchronize()
    assert target.all() and not last_has_come


def carry(gb_s, device, rows, row_bytes):
    link, starts = Throttle(gb_s, device), torch.tensor([7, 7 + rows], device=device).int()
    with (
        at_once(device) as plan,
        link.carrying(plan, Stream.of_caller(device), row_bytes, starts, 0),
    ):
        pass


def test_the_time_that_a_transfer_took_counts():
    with mock.patch.object(throttle, "time") as clock:
        clock.monotonic.side_effect = [10.0, 10.5]
        carry(2, torch.device("cpu"), 4, 10**9)
    clock.sleep.assert_called_once_with(1.5)


@pytest.mark.gpu
def test_the_kernel_holds_its_stream():
    device = torch.device("cuda", 0)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    carry(1, device, 1, 1)  # loads the kernel
    start.record()
    carry(1, device, 50, 10**6)
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 49.9


def test_it_works_with_a_capacity(device):
    settings = {"device": device, "mirror": 2, "link_gb_s": 1, "capacity_factor": 1}
    cases.matches(settings, cases.Case(tokens=(9,)))


def test_it_needs_a_mirror():
    with pytest.raises(ConfigError, match="link_gb_s: only a mirror's link can be slowed"):
        overlap.Runtime(link_gb_s=25)
