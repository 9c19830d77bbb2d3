"""Each mover gives the reference's results, and the same bits as the other."""

from unittest import mock

import numpy as np
import pytest
import torch

import overlap
from overlap.a2a.runs import Run, Runs
from overlap.errors import ConfigError, InputError
from overlap.schedulers import costs, recording
from tests import cases
from tests.cases import Case
from tests.driver_stub import stubbed_driver
from tests.integrations.loops import SIZES, like_the_loop
from tests.races import Detector
from tests.ranks import new_runtime, shared_runtime

LINKS = pytest.mark.parametrize("transport", ["peer", "host"])
ENGINES = {"mover": "copy_engines"}
CASES = {
    "ragged": Case(tokens=(5, 301, 0, 40), experts=12, top_k=3),
    "nothing": Case(tokens=(0,) * 4, experts=12),
    "all on one rank": Case(tokens=(30, 9, 1, 2), experts=12, picks=((0, 1), (-1, 2))),
    "odd rows": Case(tokens=(33,) * 4, hidden=7, experts=12, top_k=5),
    "pieces": Case(tokens=(4500, 900, 0, 7), hidden=512, intermediate=8, experts=12),
}


def test_the_runs_of_three_ranks():
    # [target, distance, piece]: rank 1 sends 2 + 1 rows to rank 2, and 0 + 4 to rank 0.
    rows = np.array([[[0, 0], [5, 6], [0, 4]], [[0, 0], [3, 0], [7, 0]], [[0, 0], [2, 1], [9, 8]]])
    sent = [[Run(2, 0, 0, 2)], [Run(2, 2, 11, 1), Run(0, 3, 11, 4)]]
    assert Runs.of(rows, 1) == (sent, [[Run(1, 0, 0, 10)], []], 7)


def same_bits(settings, case, **more):
    """Twice by each mover. The buffers start empty, and have to grow."""
    with new_runtime(**settings, **ENGINES, timeout=60, **more) as runtime:
        case, results, kind = case.on(runtime), [], type(runtime.transport.ops)
        layer = cases.build(case, runtime)
        for mover in ("copy_engines", "sms") * 2:
            runtime.configure(mover=mover)
            with mock.patch.object(kind, "carry", autospec=True, side_effect=kind.carry) as carry:
                results.append(cases.forward(case, layer)())
            assert carry.called == (len(results) == 1), "a plan is lowered once"
        runtime.check()
        cases.assert_matches(results[0], case, runtime)
        torch.testing.assert_close(results, [results[0]] * 4, rtol=0, atol=0)


@LINKS
@pytest.mark.parametrize("case", CASES)
def test_on_three_ranks(pools, device, transport, case):
    pools(3, device).run(same_bits, {"device": device, "transport": transport}, CASES[case])


@LINKS
def test_over_two_hops(pools, device, transport):
    settings = {"device": device, "transport": transport, "ranks_per_node": 2}
    pools(4, device).run(same_bits, settings, CASES["ragged"])


@LINKS
@pytest.mark.parametrize(
    "more",
    [{"partition": "cap"}, {"schedule": "serial"}, {"dispatch_dtype": "fp8"}, {"link_gb_s": 5}],
    ids=str,
)
def test_in_a_mirror(device, transport, more):
    case = Case(tokens=(600,), hidden=256, experts=8, top_k=3)
    same_bits({"device": device, "transport": transport, "mirror": 4}, case, **more)


@LINKS
@pytest.mark.parametrize("mover", ["sms", "copy_engines"])
def test_short_first_and_last_chunks(pools, device, transport, mover):
    settings = {"device": device, "transport": transport, "mover": mover}
    pools(3, device).run(with_uneven_chunks, settings)


def with_uneven_chunks(settings):
    with (
        mock.patch.object(costs, "best_shares", return_value=(1, 6, 9, 2)),
        new_runtime(**settings, timeout=60) as runtime,
    ):
        for tokens in ((5, 301, 0), (7, 2, 3)):  # the second call makes room for the worst case
            case = Case(tokens=tokens, experts=12, picks=((0, 1), (2, 3))).on(runtime)
            cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
        y = cases.build(case, runtime).experts(
            *(t.to(runtime.device) for t in Case((36,) * 3).on(runtime).inputs(0)[:3])
        )
        assert y.grad_fn.call.handle.bounds == [0, 2, 14, 32, 36]


@LINKS
@pytest.mark.parametrize("mover", ["sms", "copy_engines"])
@pytest.mark.parametrize(
    "one_turn",
    [
        pytest.param(False, marks=pytest.mark.quick(transport="peer")),
        pytest.param(True, marks=pytest.mark.quick(transport="host")),
    ],
)
def test_paired_in_either_order(pools, device, transport, mover, one_turn):
    pools(2, device).run(
        paired, {"device": device, "transport": transport, "mover": mover}, one_turn
    )


def paired(settings, one_turn):
    with mock.patch.object(costs, "one_turn", return_value=one_turn):
        like_the_loop(settings, SIZES[:4], reentrant=False)


@LINKS
@pytest.mark.parametrize("asked", [0, "auto"])
def test_a_budget_of_no_sms(device, transport, asked):
    settings = {"device": device, "mirror": 4, "transport": transport, "comm_sms": asked, **ENGINES}
    cases.matches(settings, CASES["pieces"])
    like_the_loop(settings, SIZES[:3])
    runtime = shared_runtime(**settings)
    assert runtime.partition.mode == "off" and "the copy engines" in str(runtime)
    if device == "cuda":
        assert runtime.partition.compute_sms == runtime.partition.sms


@LINKS
def test_no_kernel_touches_the_link_or_raises_what_a_copy_completes(transport):
    with (
        stubbed_driver() as stub,
        new_runtime(device="cpu", mirror=2, transport=transport, **ENGINES) as runtime,
    ):
        layer = overlap.MoE(64, 64, 4, 2, runtime, dtype=torch.bfloat16)
        layer(torch.zeros(16, 64, dtype=torch.bfloat16))
    names = [name for name, *_ in stub.log]
    assert names.count("cuStreamWriteValue32_v2") == 2 * 4 * (2 if transport == "host" else 1)
    packs = [arguments for name, _, arguments in stub.log if name == "dispatch"]
    assert "copy" not in names and len(packs) == 4
    assert not any(pack.handshake.raised for pack in packs)


@LINKS
def test_a_trace_has_a_track_for_each_stream(transport):
    with new_runtime(device="cpu", mirror=2, transport=transport, **ENGINES) as runtime:
        case = Case().on(runtime)
        layer = cases.build(case, runtime)
        with (
            Detector().watching(runtime),
            mock.patch("overlap.schedulers.tracing._mark"),
            recording(runtime.device) as trace,
        ):
            cases.forward(case, layer)
    tracks = {track for track, *_ in trace._marks if track.endswith("copies")}
    assert len(tracks) == (2 if transport == "host" else 1)


@LINKS
def test_a_bad_id_leaves_the_runtime_usable(device, transport):
    runtime = shared_runtime(device=device, mirror=2, transport=transport, **ENGINES)
    case = Case(tokens=(9,), picks=((0, 4),)).on(runtime)
    with pytest.raises(InputError, match="4"):
        cases.forward(case, cases.build(case, runtime))
    cases.matches({"device": device, "mirror": 2, "transport": transport, **ENGINES})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"capacity_factor": 2}, "rule out capacity_factor"),
        ({"transport": "collective"}, "need the peer or the host"),
    ],
)
def test_what_they_cannot_do_is_refused(more, message):
    with pytest.raises(ConfigError, match=f"mover: .*{message}"):
        overlap.Runtime(**ENGINES, **more)


def refused_where_auto_finds_no_shared_memory():
    message = "mover copy_engines needs .* the transport is collective: the ranks are CPUs"
    with pytest.raises(ConfigError, match=message):
        overlap.Runtime(device="cpu", **ENGINES)
    with overlap.Runtime(device="cpu") as runtime, pytest.raises(ConfigError, match=message):
        runtime.configure(**ENGINES)


def test_nor_does_a_collective_pose_as_them(pools):
    pools(2, "cpu").run(refused_where_auto_finds_no_shared_memory)
