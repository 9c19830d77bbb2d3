"""A mirror's link, slowed to a rate."""

from collections import Counter
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import Throttle, throttle
from overlap.cuda import Stream, at_once
from overlap.errors import ConfigError
from tests import cases
from tests.ranks import new_runtime


@pytest.mark.parametrize("transport", ["peer", "host"])
def test_every_byte_is_charged_and_results_stay_right(device, transport):
    charged, finish = Counter(), Throttle.finish

    def charge(link, plan, stream, row_bytes, starts, piece):
        def add(starts):
            charged[link] += int(starts[piece + 1] - starts[piece]) * row_bytes

        plan.call(stream, add, starts)
        finish(link, plan, stream, row_bytes, starts, piece)

    settings = {"device": device, "mirror": 4, "transport": transport, "link_gb_s": 1}
    with new_runtime(**settings) as runtime, mock.patch.object(Throttle, "finish", charge):
        case = cases.Case(tokens=(9,), experts=8).on(runtime)
        cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
        sent, link = runtime.counters.bytes_sent["node"], runtime.transport.peers
    # Over peer a row crosses once: a dispatch's on its way out, a combine's on its way in.
    assert charged[link.outward] + charged[link.inward] == sent * (2 if transport == "host" else 1)
    assert min(charged[link.outward], charged[link.inward]) > 0.4 * sent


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
