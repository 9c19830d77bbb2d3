"""`deep_ep.ElasticBuffer`, against rows that are picked out in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from overlap import deep_ep
from overlap.errors import ConfigError, InputError
from tests.deep_ep.cases import EXPERTS, TOP_K, connected, drawn, expected, ranks_of, same


def to_length(rows, length, value=0):
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, length - len(rows)), value=value)


def compact(buffer, mine, want, exact):
    stats = mine.ids.new_ones(len(want.picks), dtype=torch.int32)
    x, ids, weights, handle, end = buffer.dispatch(
        mine.x, mine.ids, mine.weights, stats, EXPERTS, expert_alignment=4, do_cpu_sync=exact,
        previous_event=buffer.capture(), async_with_compute_stream=True,
    )  # fmt: skip
    end.current_stream_wait()
    rows = len(want.x) if exact else buffer.num_max_tokens_per_rank * buffer.num_ranks
    same((x, weights), (to_length(want.x, rows), to_length(want.weights, rows)))
    same(ids, to_length(want.ids, rows, -1))
    rounded = [-(-count // 4) * 4 for count in want.picks]
    assert handle.num_recv_tokens_per_expert_list == rounded
    assert (
        handle.psum_num_recv_tokens_per_expert.tolist() == torch.tensor(rounded).cumsum(0).tolist()
    )
    ends = want.sources.bincount(minlength=buffer.num_ranks).cumsum(0)
    same(handle.psum_num_recv_tokens_per_scaleup_rank, ends.int())
    assert (stats - 1).tolist() == want.picks

    again = buffer.dispatch(mine.x * 2, topk_weights=mine.weights * 2, handle=handle)
    same(again[:3], (x * 2, ids, weights * 2))
    y, summed, _ = buffer.combine(x, handle, weights, bias=mine.x)
    same(y, mine.x * (ranks_of(mine.ids, buffer.group).sum(1, keepdim=True) + 1))
    same(summed, mine.weights * (mine.ids >= 0))


def expanded(buffer, mine, want, exact):
    (values, scales), ids, weights, handle, _ = buffer.dispatch(
        (mine.values, mine.scales), mine.ids, mine.weights, num_experts=EXPERTS, expert_alignment=8,
        do_cpu_sync=exact, do_expand=True, use_tma_aligned_col_major_sf=True,
    )  # fmt: skip
    picks = [(want.ids == expert).nonzero(as_tuple=True) for expert in range(len(want.picks))]
    rounded = [-(-count // 8) * 8 for count in want.picks]
    worst = buffer.num_max_tokens_per_rank * buffer.num_ranks * min(TOP_K, len(picks))
    slots = sum(rounded) if exact else -(-(worst + 7 * len(picks)) // 8) * 8

    def spread(value):
        each = [to_length(value(*pick), size) for pick, size in zip(picks, rounded, strict=True)]
        return to_length(torch.cat(each), slots)

    same(values.float(), spread(lambda row, _: want.values[row]))
    same((scales, ids), (spread(lambda row, _: want.scales[row]), None))
    same(weights, spread(lambda row, pick: want.weights[row, pick]))
    assert not slots or (scales.stride(0) == 1 and scales.stride(1) % 4 == 0)
    ends = [sum(rounded[:expert]) + count for expert, count in enumerate(want.picks)]
    assert handle.psum_num_recv_tokens_per_expert.tolist() == ends

    x = buffer.dispatch(mine.x, handle=handle, do_expand=True)[0]
    same(x, spread(lambda row, _: want.x[row]))
    x[weights == 0] = torch.nan  # padding is not read
    y, summed, _ = buffer.combine(x, handle, weights)
    same(y, mine.x * (mine.ids >= 0).sum(1, keepdim=True))
    same(summed, mine.weights * (mine.ids >= 0))


def every_way(settings, check):
    with connected(settings) as (group, runtime):
        for tokens in ((9, 30), (0, 300), (0,)):
            buffer = deep_ep.ElasticBuffer(group, num_max_tokens_per_rank=max(tokens))
            mine = drawn(group.rank(), tokens, runtime.device)
            for exact in (True, False):
                check(buffer, mine, expected(group, tokens, runtime.device), exact)


@pytest.mark.parametrize("check", [compact, expanded])
def test_both_layouts_with_exact_and_worst_case_sizes(on_ranks, check):
    on_ranks(2, every_way, check)


def mistakes():
    with connected({"device": "cpu"}) as (group, _):
        buffer, mine = deep_ep.ElasticBuffer(group), drawn(0, (8,), "cpu")
        good = {"x": mine.x, "topk_idx": mine.ids, "num_experts": EXPERTS}
        handle = buffer.dispatch(**good)[3]
        reused = {"topk_idx": None, "handle": handle}
        for change, words in (
            ({"handle": handle}, "either a handle or topk_idx"),
            ({"num_experts": None}, "num_experts must be"),
            ({"do_cpu_sync": False}, "num_max_tokens_per_rank must be an integer of at least 8"),
            ({"topk_weights": mine.weights[:, :2]}, r"topk_weights must be a tensor of \[8, 3\]"),
            ({**reused, "do_expand": True}, "do_expand needs"),
            ({**reused, "expert_alignment": 8}, "expert_alignment is 8, but the handle has 1"),
            ({"num_sms": -2}, "num_sms must be"),
        ):
            with pytest.raises(InputError, match=words):
                buffer.dispatch(**good | change)
        with pytest.raises(ConfigError, match=r"does not have ElasticBuffer\.pp_send"):
            buffer.pp_send(mine.x, 0)
        same(buffer.dispatch(**good)[0], buffer.dispatch(mine.x, handle=handle)[0])


def test_mistakes_are_named_and_leave_the_buffer_usable(pools):
    pools(2, "cpu").run(mistakes)
