"""What a sweep recommends and predicts, and the routing that it replays."""

import numpy as np
import pytest
import torch

from overlap.config import Config
from overlap.errors import ConfigError
from overlap.experiments import routing
from overlap.experiments.bench.table import Timing
from overlap.experiments.sweep import prediction, recommendation
from overlap.experiments.sweep.results import Result

#: With one round that something has disturbed.
NOISE = (-0.5, -0.5, 0, 0, 0, 0.5, 15)


def point(sms, ms, serial=70):
    times = {"overlapped": ms, "serial": serial, "compute": 30}
    return Result(
        key=str(sms),
        sweep={"runtime.comm_sms": sms},
        config={"runtime": {"comm_sms": sms}},
        times={name: Timing.of([time + d for d in NOISE]) for name, time in times.items()},
        link_gb_s=1,
    )


@pytest.mark.parametrize(
    ("times", "advice", "reason"),
    [
        ({4: 60, 8: 40, 20: 42}, "comm_sms=8", "(1.75x), which hides 75% of the traffic. Every"),
        ({4: 60, 8: 40.8, 20: 40}, "comm_sms=8", "It ties with runtime.comm_sms=20"),
        ({4: 69.5, 8: 75}, "schedule=serial", "ties with serial's 70.00"),
        ({4: 80}, "schedule=serial", "loses to serial's 70.00"),
    ],
)
def test_the_recommendation(times, advice, reason):
    found = recommendation.judge([point(*pair) for pair in times.items()])
    assert found.advice == f"Use runtime.{advice}" and reason in found.reason


def test_a_difference_that_the_clocks_drift_explains_is_a_tie():
    assert (
        recommendation.judge([point(8, 46, serial=70), point(4, 48, serial=70)]).choice.key == "8"
    )
    assert (
        recommendation.judge([point(8, 46, serial=70), point(4, 48, serial=73)]).choice.key == "4"
    )


def test_serial_is_advised_only_if_no_point_beats_it():
    assert recommendation.judge([point(8, 66, serial=66.5), point(4, 66.2)]).choice.key == "4"


def test_points_that_all_run_serially_differ_only_by_noise():
    points = [point(4, 60), point(8, 70)]
    for one in points:
        one.config["runtime"]["schedule"] = "serial"
    found = recommendation.judge(points)
    assert found.advice == "There is no budget to choose" and "Set it to paired" in found.reason
    for one, mover in zip(points, ("copy_engines", "sms"), strict=True):
        one.sweep = {"runtime.mover": mover}
    assert recommendation.judge(points).advice == "Use runtime.mover=copy_engines"


def test_no_share_is_given_of_traffic_that_is_within_the_noise():
    assert point(4, 30, serial=30.5).hidden is None


def test_a_prediction_that_can_be_worked_out_by_hand(tmp_path):
    """Every token picks experts 0, 1 and 3, of which each rank of 2 x 2 holds one."""
    np.savez(tmp_path / "t.npz", version=1, experts=4, ids=[[[0, 1, 3]]])
    changes = {"bench.routing": str(tmp_path / "t.npz"), "bench.tokens": 1000, "model.top_k": 3}
    changes |= {"model.num_experts": 4, "cluster.nodes": 2, "cluster.gpus_per_node": 2}
    two, four = prediction.predict(Config().updated(changes | {"cluster.network_gb_s": 10}))
    row = 128 * 2 + 8 * 3
    assert (two.ep_size, two.node_bytes, two.network_bytes) == (2, 1000 * row, 0)
    assert (four.node_bytes, four.network_bytes) == (2000 * row, 1000 * row)
    assert four.transfer_ms == pytest.approx(1000 * row / 10e6)
    assert four.busiest == pytest.approx(4 / 3)


GRANITE = {"bench.routing": "granite", "model.num_experts": 32, "model.top_k": 8}


def test_the_shipped_trace_is_uneven_and_is_repeated():
    picks = routing.picks(Config().updated(GRANITE), 2048, torch.Generator())
    loads = picks.flatten().bincount()
    assert torch.equal(picks[:1024], picks[1024:]) and loads.max() > 1.5 * loads.float().mean()


def test_drawn_picks_keep_to_their_groups():
    changes = {
        "model.num_experts": 32,
        "model.top_k": 4,
        "router.groups": 8,
        "router.top_groups": 2,
    }
    picks = routing.picks(Config().updated(changes), 500, torch.Generator())
    assert max(len(set(row)) for row in (picks // 4).tolist()) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.top_k": 2}, "needs model.num_experts=32 model.top_k=8"),
        ({"bench.routing_layer": 24}, "has layers 0 to 23"),
        ({"bench.routing": "granit"}, "cannot read granit: .*the package has granite"),
        ({"bench.routing": "~nobody-at-all/a.npz"}, "cannot read"),
        ({"bench.routing": __file__}, r"is no \.npz"),
    ],
)
def test_a_trace_that_does_not_fit(changes, message):
    with pytest.raises(ConfigError, match=message):
        routing.read_trace(Config().updated(GRANITE | changes))


def test_a_damaged_trace(tmp_path):
    path = tmp_path / "t.npz"
    np.savez_compressed(path, ids=np.arange(9999), version=1, experts=32)
    path.write_bytes(path.read_bytes()[:57] + b"\xff" * 40 + path.read_bytes()[97:])
    with pytest.raises(ConfigError, match=r"is no \.npz"):
        routing.read_trace(Config().updated(GRANITE | {"bench.routing": str(path)}))
