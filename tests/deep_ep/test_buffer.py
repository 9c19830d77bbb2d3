"""`deep_ep.Buffer`, against rows that are picked out in plain PyTorch."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from overlap import OverlapError, deep_ep
from overlap.errors import ConfigError, ExchangeError, InputError
from tests.deep_ep.cases import EXPERTS, connected, drawn, expected, ranks_of, same
from tests.races import Detector


def layout_of(buffer, ids, **options):
    by_rank, _, by_expert, goes, event = buffer.get_dispatch_layout(ids, EXPERTS, **options)
    names = {"num_tokens_per_rank": by_rank, "num_tokens_per_expert": by_expert}
    return {**names, "is_token_in_rank": goes, "previous_event": event}


def there_and_back(group, device, tokens, asynchronous):
    buffer, how = deep_ep.Buffer(group), {"async_finish": asynchronous}
    mine, want = drawn(group.rank(), tokens, device), expected(group, tokens, device)
    wide = mine.x.float()  # before the event, which is all that the calls wait for
    layout = layout_of(buffer, mine.ids, previous_event=buffer.capture(), **how)
    picks = {"topk_idx": mine.ids, "topk_weights": mine.weights}

    x, ids, weights, counts, handle, end = buffer.dispatch(mine.x, **layout, **picks, **how)
    end.current_stream_wait()
    same((x, ids, weights, counts), (want.x, want.ids, want.weights, want.picks))
    same(layout["is_token_in_rank"], goes := ranks_of(mine.ids, group))
    everyones = [expected(group, tokens, device, to).sources for to in range(group.size())]
    rows = torch.stack([sources.bincount(minlength=group.size()) for sources in everyones], 1)
    same(handle[0], rows.cumsum(0).int())

    ids.fill_(0)  # these are the caller's, and the handle must not depend on them
    (values, scales), *_, end = buffer.dispatch((mine.values, mine.scales), handle, **how)
    end.current_stream_wait()
    same((values.float(), scales), (want.values, want.scales))

    factor, factors = group.rank() + 1, torch.arange(1, group.size() + 1, device=device)
    y, summed, end = buffer.combine(x * factor, handle, weights, (mine.x, mine.x), **how)
    with end:
        pass
    same(y, mine.x * ((goes * factors).sum(1, keepdim=True) + 2))
    same(summed, mine.weights * (mine.ids >= 0))

    x, ids, _, counts, handle, _ = buffer.dispatch(wide, **layout, expert_alignment=4)
    same((x, ids, counts), (want.x.float(), None, [-(-count // 4) * 4 for count in want.picks]))

    worst, real = max(tokens) * group.size() + 1, len(want.x)
    x, ids, _, counts, handle, _ = buffer.dispatch(
        mine.x, **layout, **picks, num_worst_tokens=worst
    )
    same((x[:real], ids[:real], counts, len(x), len(ids)), (want.x, want.ids, [], worst, worst))
    assert not x[real:].any() and (ids[real:] == -1).all()
    x[real:] = torch.nan
    same(buffer.combine(x, handle)[0], mine.x * goes.sum(1, keepdim=True))


def every_way(settings):
    with connected(settings) as (group, runtime):
        for tokens, asynchronous in (((9, 30, 1), False), ((0, 700), True), ((0,), True)):
            there_and_back(group, runtime.device, tokens, asynchronous)


@pytest.mark.parametrize("ranks", [2, 4])
def test_rows_come_in_the_order_of_their_ranks_and_go_back(on_ranks, ranks):
    on_ranks(ranks, every_way)


def test_two_hops(pools, settings):
    pools(4, settings["device"]).run(every_way, {**settings, "ranks_per_node": 2})


def in_groups(device, teams):
    with connected({"device": device}, dist.new_subgroups_by_enumeration(teams)[0]) as (group, run):
        there_and_back(group, run.device, (5, 8), True)


@pytest.mark.parametrize("teams", [[[0, 3], [1, 2]], [[0], [1], [2], [3]]])
def test_groups_that_are_smaller_than_the_job(pools, device, teams):
    pools(4, device).run(in_groups, device, teams)


def in_turns():
    """As in a pipeline, the second group makes its buffer only when the first is done."""
    group, first = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0], dist.get_rank() < 2
    with connected({"device": "cpu", "transport": "peer", "timeout": 10}, group):
        if not first:
            dist.recv(torch.zeros(1), dist.get_rank() - 2)
        with mock.patch.object(deep_ep.Buffer, "num_sms", 8):
            there_and_back(group, "cpu", (5, 8), True)
        if first:
            dist.send(torch.zeros(1), dist.get_rank() + 2)


def test_a_group_that_is_connected_needs_no_other_rank(pools):
    pools(4, "cpu").run(in_turns)


def by_hand(code):
    with connected({"device": "cpu"}) as (group, _):
        mine = drawn(group.rank(), (9, 4), "cpu")
        names = {"deep_ep": deep_ep, "group": group, "num_experts": EXPERTS, "x": mine.x.float()}
        exec(code, names := names | {"topk_idx": mine.ids, "topk_weights": mine.weights})
        weight = (mine.weights * (mine.ids >= 0)).sum(1, keepdim=True)
        torch.testing.assert_close(names["y"], mine.x * weight)


def test_the_docs_example(pools):
    page = (Path(__file__).parents[2] / "docs/deep_ep.md").read_text()
    pools(2, "cpu").run(by_hand, re.findall(r"```python\n(.*?)```", page, re.S)[1])


def races(transport, waits):
    """The detector does not know of `record_stream`, so it is asked only about order."""
    with connected({"device": "cpu", "transport": transport}) as (group, runtime):
        buffer, mine, detector = deep_ep.Buffer(group), drawn(group.rank(), (9,), "cpu"), Detector()
        with detector.watching(runtime):
            layout, before = layout_of(buffer, mine.ids), buffer.capture()
            x = mine.x * 2
            layout["previous_event"] = None if "input" in waits else before
            rows, *_, handle, end = buffer.dispatch(
                x, topk_idx=mine.ids, **layout, async_finish=True
            )
            if "result" in waits:
                end.current_stream_wait()
            buffer.combine(rows * 2, handle)[0].sum()
    return {race.split(":")[0] for race in detector.races if "against" in race}


@pytest.mark.parametrize("transport", ["peer", "host", "collective"])
def test_a_call_waits_for_its_event_alone_and_the_caller_only_when_it_asks(pools, transport):
    run = pools(2, "cpu").run
    assert run(races, transport, ["input", "result"]) == [set()] * 2
    assert run(races, transport, ["input"]) == [{"caller against send"}] * 2
    assert run(races, transport, ["result"]) == [{"send against caller"}] * 2


def budgets(settings, fixed):
    with connected({**settings, **fixed}) as (group, runtime):
        buffer, mine = deep_ep.Buffer(group), drawn(group.rank(), (4096,), runtime.device)
        layout, used = layout_of(buffer, mine.ids), []
        for sms in (4, 24, 4):
            config = deep_ep.Config(sms)
            x, *_, handle, _ = buffer.dispatch(mine.x, topk_idx=mine.ids, **layout, config=config)
            y, _, _ = buffer.combine(x, handle, config=config)
            same(y, mine.x * ranks_of(mine.ids, group).sum(1, keepdim=True))
            assert runtime.partition.asked_sms == fixed.get("comm_sms", sms)
            if runtime.device.type == "cuda":
                lanes = runtime.partition.sms_used()
                assert 0 < len(lanes["comm"]) <= runtime.partition.asked_sms
                assert not lanes["compute"]
                used.append(len(lanes["comm"]))
    return used


@pytest.mark.parametrize("fixed", [{}, {"comm_sms": 8}])
def test_a_call_keeps_to_its_sms(on_ranks, fixed):
    print("SMs used:", on_ranks(2, budgets, fixed))


def mistakes():
    with connected({"device": "cpu"}) as (group, runtime):
        buffer, mine = deep_ep.Buffer(group), drawn(0, (8,), "cpu")
        good = {"x": mine.x, "topk_idx": mine.ids, **layout_of(buffer, mine.ids)}
        x, *_, handle, _ = buffer.dispatch(**good)
        for change, words in (
            ({"x": mine.values}, "x must have columns of bf16"),
            ({"x": (mine.values, mine.scales[:3])}, r"x\[1\] must be a tensor of \[8, any\]"),
            ({"is_token_in_rank": None}, "is_token_in_rank must be"),
            ({"topk_idx": mine.ids + 12 * group.rank()}, r"expert id 1\d"),
            ({"topk_idx": None, "topk_weights": mine.weights}, "need topk_idx"),
            ({"topk_idx": None, "handle": handle, "x": x[:3]}, "handle is for 8 tokens"),
            ({"handle": ()}, "handle must come from"),
            ({"num_worst_tokens": 1}, "num_worst_tokens is 1"),
            ({"previous_event": 3}, "must be an EventOverlap"),
        ):
            with pytest.raises(InputError, match=words):
                buffer.dispatch(**good | change)
        with pytest.raises(InputError, match="but combine got 1"):
            buffer.combine(x[:1], handle)
        for call, name in (
            (lambda: deep_ep.Buffer(group, low_latency_mode=True), "low_latency_mode"),
            (lambda: buffer.low_latency_dispatch(x, use_fp8=True), "Buffer.low_latency_dispatch"),
            (lambda: handle[3], r"handle\[3\]"),
        ):
            with pytest.raises(ConfigError, match=f"does not have {name}"):
                call()

        other = deep_ep.Buffer(group)
        buffer.destroy()
        with pytest.raises(OverlapError, match="destroyed"):
            buffer.combine(x, handle)
        same(other.dispatch(mine.x, handle)[0], x)
        other.destroy()
        assert runtime.engine.closed


def test_mistakes_are_named_and_leave_the_buffer_usable(pools):
    pools(2, "cpu").run(mistakes)


def out_of_step():
    with connected({"device": "cpu", "transport": "peer"}) as (group, _):
        buffer, mine = deep_ep.Buffer(group), drawn(0, (8,), "cpu")
        x, *_, handle, _ = buffer.dispatch(mine.x, **layout_of(buffer, mine.ids))
        with (
            mock.patch("overlap.distributed.rendezvous.end_job_at_exit"),
            pytest.raises(ExchangeError, match="out of step"),
        ):
            buffer.combine(x, handle) if group.rank() else buffer.dispatch(mine.x, handle)
            buffer.combine(x, handle)


def test_ranks_that_make_different_calls_get_an_error(pools):
    pools(2, "cpu").run(out_of_step)


def test_install_makes_the_imports_ours():
    with mock.patch.dict(sys.modules):
        deep_ep.install()
        from deep_ep import Buffer
        from deep_ep.utils import EventHandle

        assert (Buffer, EventHandle) == (deep_ep.Buffer, deep_ep.EventHandle)
        with pytest.raises(ImportError, match="HybridEPBuffer"):
            from deep_ep import HybridEPBuffer  # noqa: F401
        with pytest.raises(ConfigError, match="capacity_factor"):
            deep_ep.install(capacity_factor=2)
        sys.modules["deep_ep"] = pytest
        with pytest.raises(ConfigError, match="imported already"):
            deep_ep.install()
