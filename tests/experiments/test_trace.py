"""`overlap.trace`: what its summary says of faults that were put there."""

import json
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

import overlap
from overlap.config import RuntimeConfig
from overlap.errors import InputError
from overlap.experiments.loads import Loads, Slots, balance
from overlap.experiments.trace import recorder
from overlap.experiments.trace.account import Account, account
from overlap.experiments.trace.summary import Circumstances, summarize
from overlap.schedulers import Span
from overlap.schedulers.tracing import OTHER, starved
from tests.ranks import new_runtime, shared_runtime


def two_layers(runtime, tokens=256):
    """Even loads, unless a router's bias is set."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(overlap.MoE(64, 32, 16, 4, runtime, bias_step=0) for _ in range(2)))
    return layers, torch.randn(tokens, 64, device=runtime.device)


def traced(settings, path, slow=None, hot=None):
    runtime = shared_runtime(**settings)
    (first, second), x = two_layers(runtime)
    if hot is not None:
        second.router.bias.view(runtime.config.mirror or runtime.ep_size, -1)[hot] = 9

    def step(pause):
        y = first(x)
        time.sleep(pause * (runtime.rank == slow))
        second(x + y).sum().backward()

    step(0)
    runtime.engine.group.gather(None, "start together")
    with overlap.trace(path, runtime) as trace:
        step(0.7)
    return trace.summary


@pytest.mark.quick(settings="peer")
def test_a_slow_host_is_named(on_ranks, tmp_path):
    summary, same = on_ranks(2, traced, tmp_path / "new" / "t.json", slow=1)
    assert summary == same and (summary.slow_host, summary.hot_rank) == (1, None)
    assert 600 < summary.host_wait_ms < summary.step_ms
    assert "Rank 1 has a slow host" in str(summary) and summary.advice.startswith("rank 1: ")
    file = json.loads((tmp_path / "new" / "t.json").read_text())
    ranks = [e["args"]["name"] for e in file["traceEvents"] if e["name"] == "process_name"]
    assert ranks == ["rank 0", "rank 1"] and file["otherData"]["summary"] == str(summary)


@pytest.mark.quick(settings="peer")
def test_a_hot_rank_is_named(on_ranks, tmp_path):
    summary = on_ranks(2, traced, tmp_path / "t.json", hot=1)[0]
    assert summary.hot_rank == 1 and summary.imbalance == pytest.approx(1.5, abs=0.05)
    assert "Rank 1 is hot, with 2.00 times in layer " in str(summary)


def test_a_mirror_names_both_too(device, tmp_path):
    summary = traced({"device": device, "mirror": 4}, tmp_path / "t.json", slow=0, hot=2)
    assert (summary.slow_host, summary.hot_rank) == (0, 2)
    assert "The host is slow" in str(summary) and "a cluster would" in str(summary)


def test_exposed_time_is_the_step_less_the_step_without_a_slow_link(device, tmp_path):
    def seconds():
        start = time.perf_counter()
        step()
        runtime.check()
        return time.perf_counter() - start

    def step():
        (first(x).sum() + second(x[:128]).sum()).backward()

    with new_runtime(device=device, mirror=4, transport="peer", schedule="serial") as runtime:
        (first, second), x = two_layers(runtime, 512)
        unslowed = min(seconds() for _ in range(3))
        runtime.configure(link_gb_s=0.003)
        step()
        with overlap.trace(tmp_path / "t.json", runtime) as trace:
            step()
    summary = trace.summary
    lost = summary.step_ms - 1e3 * unslowed
    assert summary.exposed_ms == pytest.approx(lost, abs=0.15 * summary.step_ms)
    assert summary.exposed_by_layer[0] > 2 * summary.exposed_by_layer[1] > 0
    assert "most in layer 0 (" in str(summary) and summary.advice.startswith('schedule="paired"')


def test_an_account_that_can_be_worked_out_by_hand():
    """As on a GPU: lanes run at once, and from 20 to 23 nothing does."""
    spans = [
        Span(OTHER, OTHER, 0, 4, None, host_wait=1),
        Span("comm", "dispatch 0", 4, 6, 0),
        Span("comm", "dispatch 1", 6, 9, 0),
        Span("comm: receive", "dispatch 1", 5, 9, 0),
        Span("compute", "experts 0", 6, 8, 0),
        Span("compute", "experts 1", 9, 14, 0),
        Span("comm", "combine 0", 10, 20, 1),
        Span("comm", "combine 1", 23, 25, 1),
    ]
    alone = account(spans, sends=True, gaps_are_the_hosts=True)
    assert (alone.step, alone.exposed, alone.host_wait) == (25, {0: 3, 1: 8}, 4)
    assert (alone.transfers, alone.other_layers, alone.experts) == (17, 4, 7)
    with_peers = account(spans, sends=True, gaps_are_the_hosts=False)
    assert (with_peers.exposed, with_peers.host_wait) == ({0: 3, 1: 11}, 1)
    assert account(spans, sends=False, gaps_are_the_hosts=True).exposed == {}


HEALTHY = Account(100, {0: 2}, host_wait=1, transfers=30, other_layers=40, experts=55)
WAITING = {"exposed": {0: 30}}


@pytest.mark.parametrize(
    ("first", "second", "picks", "how", "advice", "slow_host"),
    [
        ({}, {}, [5, 5], {}, "comm_sms=4, which leaves", None),
        (WAITING, WAITING, [5, 5], {"paired": False}, "chunks=4, or several micro-batches", None),
        (*[WAITING | {"transfers": 90}] * 2, [5, 5], {}, "comm_sms=12, or dispatch_dtype", None),
        (WAITING, {}, [1, 9], {}, "balancing the router", None),
        (WAITING, {"host_wait": 29}, [5, 5], {}, "rank 1: ", 1),
        (WAITING, {"other_layers": 68}, [5, 5], {}, "rank 1: ", 1),
        ({}, {"other_layers": 68}, [5, 5], {"pipelined": True}, "comm_sms=4", None),
        ({}, {"host_wait": 29}, [5, 5], {"pipelined": True, "comm_sms": 0}, "nothing", None),
        ({"host_wait": 30}, {"host_wait": 29}, [5, 5], {}, "chunks=1, or larger", 0),
    ],
)
def test_the_advice_goes_to_the_cause(first, second, picks, how, advice, slow_host):
    accounts = {0: replace(HEALTHY, **first), 1: replace(HEALTHY, **second)}
    usual = Circumstances(RuntimeConfig(), comm_sms=8, chunks=2, paired=True, pipelined=False)
    summary = summarize(
        accounts, balance([Loads((0, 1), {0: picks})], Slots()), usual._replace(**how)
    )
    assert summary.advice.startswith(advice) and summary.slow_host == slow_host


def test_a_gpu_has_waited_only_if_it_was_close_behind_the_host():
    assert [starved(10, 20, queued) for queued in (2, 15, 19, 20)] == [0, 0, 8, 10]


def one_rank_traces(path):
    runtime = shared_runtime(device="cpu", transport="peer")
    layers, x = two_layers(runtime, 8)
    with mock.patch.object(recorder, "_PATIENCE_SECONDS", 0.1):
        if runtime.rank == 1:
            with pytest.warns(match="the trace has only rank 1"), overlap.trace(path):
                layers(x)
        else:
            layers(x)
    runtime.engine.group.gather(None, "go on together")
    with overlap.trace(path.with_name("all.json")) as trace:
        layers(x)
    return str(trace.summary)


def test_a_rank_that_traces_alone_holds_nobody_up(pools, tmp_path):
    assert "slowest of 2 ranks" in pools(2, "cpu").run(one_rank_traces, tmp_path / "one.json")[0]
    assert '"rank 0"' not in (tmp_path / "one.json").read_text()


def test_mistakes(tmp_path, capsys):
    runtime, path = shared_runtime(device="cpu", mirror=4), tmp_path / "t.json"
    with pytest.raises(InputError, match="path must name"), overlap.trace(runtime):
        pass
    with (
        pytest.raises(InputError, match="nested"),
        overlap.trace(path, runtime),
        overlap.trace(path, runtime),
    ):
        pass
    assert not path.exists()
    with overlap.trace(path, runtime):
        pass
    assert "No MoE layer ran" in capsys.readouterr().out
