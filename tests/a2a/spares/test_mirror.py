"""A mirror that plays one rank of an uneven group, beside such a group of real ranks."""

import gc
import time
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import Connector, CopyExchange
from overlap.config import RuntimeConfig
from overlap.cuda import Stream
from overlap.errors import ConfigError, InputError
from overlap.experiments.loads import Loads, Slots, balance
from tests import cases
from tests.a2a.spares.common import GRANITE, copies_always_pay, hot, played_rank_matches
from tests.cases import Case
from tests.driver_stub import stubbed_driver
from tests.ranks import new_runtime, shared_runtime
from tests.test_scripts import script

CASE = hot(Case(tokens=(40,), experts=8))
#: Rank 0 has experts 0 and 1, and rank 3 has expert 6.
PICKS = {0: 4 * 60, 1: 0, 3: 4 * 10, "busiest": 4 * 60}


@pytest.mark.parametrize("rank", PICKS)
@pytest.mark.parametrize("transport", ["peer", "host"])
@pytest.mark.parametrize("mover", ["sms", "copy_engines"])
def test_it_computes_that_ranks_picks_from_all_ranks(device, transport, mover, rank):
    settings = {"device": device, "transport": transport, "mover": mover, "mirror": 4}
    assert played_rank_matches({**settings, "mirror_rank": rank}, CASE) == PICKS[rank]


@pytest.mark.parametrize("rank", PICKS)
@pytest.mark.parametrize("expert_dtype", ["bf16", "fp8"])
def test_with_spare_experts_every_rank_has_the_mean(device, rank, expert_dtype):
    settings = {"device": device, "transport": "peer", "mirror": 4, "spare_experts": 2}
    case = replace(CASE, tokens=(400,), hidden=128, intermediate=128, expert_dtype=expert_dtype)
    with copies_always_pay():
        picks = played_rank_matches({**settings, "mirror_rank": rank}, case)
    assert picks == pytest.approx(700, rel=0.05)


def test_a_tensor_of_an_odd_number_of_bytes_is_copied(device):
    """At these sizes FP8 runs in PyTorch, where each matrix has one byte of exponents."""
    settings = {"device": device, "transport": "peer", "mirror": 4, "spare_experts": 2}
    case = replace(CASE, tokens=(400,), hidden=64, intermediate=32, expert_dtype="fp8")
    with copies_always_pay():
        assert played_rank_matches({**settings, "mirror_rank": 1}, case) > 600


@pytest.mark.parametrize("dispatch_dtype", ["auto", "fp8"])
def test_no_plan_keeps_a_calls_copies(dispatch_dtype):
    def alive():
        gc.collect()
        return sum(type(one) is CopyExchange for one in gc.get_objects())

    settings = {"mirror": 4, "mirror_rank": 1, "spare_experts": 1, "dispatch_dtype": dispatch_dtype}
    with new_runtime(device="cpu", **settings) as runtime:
        case, before = CASE.on(runtime), alive()
        cases.forward(case, cases.build(case, runtime))()
        assert alive() == before


def rows_and_gradients(**settings):
    """Every rank has rank 0's tokens."""
    runtime = shared_runtime(device="cpu", transport="peer", expert_grads="sum", **settings)
    case, held = CASE.on(runtime), settings.get("mirror_rank", runtime.rank)
    _, *whole = case.parameters(case.experts).values()
    weights = [one.chunk(4)[held].clone().requires_grad_() for one in whole]
    x, ids, picked, grad = case.inputs(0)
    before = runtime.counters.bytes_received["node"]
    rows = len(runtime.dispatch(x, ids, picked, case.experts).x)
    received = runtime.counters.bytes_received["node"] - before
    return (
        rows,
        received,
        torch.autograd.grad(runtime.experts(x, ids, picked, *weights), weights, grad),
    )


def test_it_has_the_real_ranks_rows_and_weight_gradients(pools):
    real = pools(4, "cpu").run(rows_and_gradients)
    for rank in (0, 3):
        torch.testing.assert_close(rows_and_gradients(mirror=4, mirror_rank=rank), real[rank])


def test_the_copies_cross_a_slowed_link():
    """Rank 1 has no pick of its own, and gets one copy: weights twice, and gradients once."""
    settings = {"mirror": 2, "mirror_rank": 1, "spare_experts": 1, "link_gb_s": 0.03}
    with new_runtime(device="cpu", transport="peer", **settings) as runtime:
        case = Case(tokens=(4,), hidden=256, intermediate=1024, top_k=1, picks=((0,),)).on(runtime)
        layer, start = cases.build(case, runtime), time.monotonic()
        cases.forward(case, layer)()
        assert time.monotonic() - start > 3 * (3 * 256 * 1024 * 4) / 0.03e9


def test_a_bad_id_is_still_found(device):
    runtime = shared_runtime(device=device, mirror=4, mirror_rank=1)
    case = replace(CASE, picks=((0, 8),)).on(runtime)
    with pytest.raises(InputError, match="expert id 8 on rank 0"):
        cases.forward(case, cases.build(case, runtime))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mirror_rank": 0}, "mirror_rank: needs a mirror of 2 to 32 ranks"),
        ({"mirror": 4, "mirror_rank": 4}, "mirror_rank: must be busiest, or a rank from 0 to 3"),
        ({"mirror": 4, "mirror_rank": "idlest"}, "mirror_rank: must be busiest or a valid rank"),
        ({"mirror": 2, "mirror_rank": 0, "spare_experts": 2}, "spare_experts: with mirror_rank"),
        ({"spare_experts": -1}, "spare_experts: must be greater than or equal to 0"),
    ],
    ids=str,
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        overlap.Runtime(device="cpu", **settings)


def granite_balance(slots):
    counts = [torch.from_numpy(ids).flatten().bincount(minlength=32) * 64 for ids in GRANITE]
    return str(balance([Loads(tuple(range(8)), dict(enumerate(map(list, counts))))], slots))


def test_spare_experts_are_suggested_only_where_they_would_help():
    plain = "the busiest rank has 1.63 times the mean picks. Rank "
    assert granite_balance(Slots(0, 8, 2267)).startswith(plain)
    assert granite_balance(Slots(0, 8, 2267)).endswith(
        "spare_experts=2 would bring the busiest to 1.03."
    )
    assert granite_balance(Slots(4, 8, 2267)) == (
        "the busiest rank has 1.02 times the mean picks, against 1.63 without the spare experts."
    )
    for useless in (Slots(0, 1, 2267), Slots(0, 8, 10**6)):
        assert "spare_experts" not in granite_balance(useless)


def test_no_suggestion_is_one_that_a_mirror_refuses():
    with new_runtime(device="cpu", mirror=2, mirror_rank=0) as runtime:
        slots = Slots.of(runtime.engine)
    assert "spare_experts=1 would" in granite_balance(slots._replace(ranks=8))


def test_on_a_gpu_auto_takes_the_transport_that_spare_experts_need():
    config = RuntimeConfig(mirror=4, spare_experts=1)
    connector = Connector(config, None, None, torch.device("cuda"), None)
    with mock.patch.multiple(Connector, _obstacle=lambda *_: None, _shared=mock.DEFAULT) as made:
        connector._inside(None, [], None, None, 0)
    assert made["_shared"].call_args.args[0] == "peer"


@pytest.mark.parametrize("expert_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize("level", [False, True])
def test_the_gpus_code_path_lends_before_it_collects(expert_dtype, level):
    settings = {"mirror": 4, "mirror_rank": 1, "transport": "peer", "spare_experts": 2}
    with (
        stubbed_driver() as stub,
        mock.patch.object(Stream, "use", nullcontext),
        mock.patch("overlap.a2a.spares.spares.is_level", return_value=level),
        new_runtime(device="cpu", **settings) as runtime,
    ):
        layer = overlap.MoE(
            256, 128, 8, 2, runtime, dtype=torch.bfloat16, expert_dtype=expert_dtype
        )
        layer(torch.zeros(300, 256, dtype=torch.bfloat16)).sum().backward()
    ours = [name for name, *_ in stub.log if name in ("plan", "assign", "lend", "collect")]
    assert [name for name, _ in groupby(ours)] == ["plan", "assign", "lend", "collect"][: 4 - level]
    collected = [args.copies.bytes for name, _, args in stub.log if name == "collect"]
    assert collected == ([] if level else [2 * 2 * 128 * 256, 2 * 128 * 256])


def test_the_benchmark_checks_and_times_every_rank():
    small = ["model.hidden_size=16", "model.intermediate_size=8", "bench.tokens=64"]
    brief = ["bench.rounds=1", "bench.seconds=0", "runtime.device=cpu", "--layers", 11]
    printed = script("bench_spares.py", *small, *brief)
    assert "the slots cost: " in printed and "The slowest is rank " in printed
    assert printed.count("speed-up: ") == 2  # the layer's, and the mean
