"""What `auto` makes of the link's timing. None of it may change a bit."""

import os
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import overlap
from overlap.a2a import probe, select
from overlap.a2a.link import PCIE_BYTES_IN_FLIGHT, Link, Rates
from overlap.a2a.peer import PeerTransport
from overlap.config import RuntimeConfig
from overlap.cuda import Stream, pci
from overlap.distributed import Topology
from overlap.errors import DeviceError
from overlap.runtime.automatic import warn_of_a_small_budget
from overlap.sm_partition import Lanes
from tests import cases
from tests.cases import Case
from tests.driver_stub import stubbed_driver

NVLINK, GOOD_PCIE = Rates(340, 380, 28, 0), Rates(36, 49, 18, 43008)
POOR_PCIE = Rates(20, 17, 7, 21504)


@pytest.mark.parametrize(
    ("rates", "settings", "mover", "pace", "gb_s"),
    [
        (NVLINK, {}, "sms", 0, 340),
        (NVLINK, {"mover": "copy_engines"}, "copy_engines", 0, 380),
        (POOR_PCIE, {}, "sms", 21504, 20),
        (POOR_PCIE, {"bytes_in_flight": 0}, "sms", 0, 20),
        (GOOD_PCIE, {}, "copy_engines", 43008, 49),
        (GOOD_PCIE, {"comm_sms": 8}, "sms", 43008, 36),
        (GOOD_PCIE, {"comm_sms": 0, "partition": "off"}, "copy_engines", 43008, 49),
        (GOOD_PCIE, {"capacity_factor": 2}, "sms", 43008, 36),
        (GOOD_PCIE, {"mirror": 2, "link_gb_s": 9}, "sms", 43008, 9),
        (None, {}, "sms", PCIE_BYTES_IN_FLIGHT, None),
    ],
)
def test_the_mover_and_the_pace(rates, settings, mover, pace, gb_s):
    link = Link(True, rates).under(RuntimeConfig(**settings))
    assert (link.mover, link.bytes_in_flight, link.gb_s) == (mover, pace, gb_s)


def test_the_pace_grows_with_the_rate_as_far_as_the_gemms_bear_it():
    assert [probe.pace_for(rate) // 1024 for rate in (5, 20, 35, 40, 60, 90)] == [
        21,
        28,
        49,
        56,
        56,
        126,
    ]


@contextmanager
def timed(**rates):
    """As if each transport's link had been timed so, and `peer` were PCIe."""
    with (
        mock.patch.object(select.Connector, "_rates", lambda _, transport: rates[transport.name]),
        mock.patch.object(pci, "lies_between", return_value=True),
    ):
        yield


def test_the_budget_follows_what_an_sm_moves():
    budgets = []
    for each in (100, 50, 28):
        with (
            stubbed_driver(),
            mock.patch.object(select.Connector, "_rates", return_value=NVLINK._replace(sm=each)),
            overlap.Runtime(device="cpu", mirror=8, transport="peer") as runtime,
        ):
            layer = overlap.MoE(2048, 8, 8, 8, runtime, dtype=torch.bfloat16)
            layer(torch.zeros(1, 2048, dtype=torch.bfloat16))
            budgets.append(runtime.partition.asked_sms)
            assert f"340 GB/s by SMs ({each} for each) and 380 by the copy engines" in str(runtime)
    assert budgets == [4, 8, 12]


def test_no_timing_changes_a_bit():
    results, movers = [], set()
    for transport in ("peer", "host"):
        for rates in (GOOD_PCIE, POOR_PCIE, NVLINK):
            with (
                timed(peer=rates, host=rates),
                mock.patch.object(PeerTransport, "least_piece_bytes", 2**19),
                overlap.Runtime(device="cpu", mirror=4, transport=transport) as runtime,
            ):
                case = Case(tokens=(4096,), hidden=1024, intermediate=8, experts=8, top_k=4).on(
                    runtime
                )
                results.append(cases.forward(case, cases.build(case, runtime))())
                movers.add(runtime.transport.link.mover)
                assert runtime.engine.automatic.overlapped_chunks > 1
    torch.testing.assert_close(results, results[:1] * 6, rtol=0, atol=0)
    assert movers == {"sms", "copy_engines"}


@contextmanager
def as_on_gpus():
    """CPU ranks go straight to the collective."""
    inside = select.Connector._inside

    def without_that(connector, *arguments):
        made = {name: getattr(connector, name) for name in dir(connector) if "__" not in name}
        return inside(
            SimpleNamespace(**made | {"device": SimpleNamespace(type="cuda")}), *arguments
        )

    with mock.patch.object(select.Connector, "_inside", without_that):
        yield


def chosen(peer, host):
    with as_on_gpus(), timed(peer=peer, host=host), overlap.Runtime(device="cpu") as runtime:
        case = Case().on(runtime)
        cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
        return runtime.transport.name


def test_peer_access_over_pcie_has_to_beat_host_memory(pools):
    assert pools(2, "cpu").run(chosen, POOR_PCIE, GOOD_PCIE) == ["host"] * 2
    assert pools(2, "cpu").run(chosen, GOOD_PCIE, POOR_PCIE) == ["peer"] * 2


def warnings_without_peer_access():
    with (
        as_on_gpus(),
        mock.patch.object(PeerTransport, "share", side_effect=DeviceError("no access")),
        warnings.catch_warnings(record=True, action="always") as caught,
        overlap.Runtime(device="cpu"),
    ):
        return [str(warning.message) for warning in caught]


def test_falling_back_to_host_is_said_once(pools):
    (said,), nothing = pools(2, "cpu").run(warnings_without_peer_access)
    assert "the host transport" in said and "no access" in said and not nothing


@pytest.mark.parametrize(
    ("sms", "two_hops", "needed"), [(2, False, 4), (4, False, 0), (6, True, 8), (8, True, 0)]
)
def test_a_budget_too_small_for_a_network(sms, two_hops, needed):
    transport = SimpleNamespace(health=SimpleNamespace(peers=[0, 1], elsewhere=[1], rank=0))
    lanes = Lanes.of(*[Stream(torch.device("cpu"), sms=sms)] * (5 + two_hops))
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn_of_a_small_budget(transport, lanes)
    assert [f"of {needed} or more" in str(one.message) for one in caught] == [True] * bool(needed)


def test_host_memory_is_taken_on_the_gpus_numa_node(tmp_path):
    allowed, card = (
        os.sched_getaffinity(0),
        SimpleNamespace(pci_domain_id=0, pci_bus_id=0x8B, pci_device_id=0),
    )
    (tmp_path / "0000:8b:00.0").mkdir()
    with (
        mock.patch.object(pci, "_DEVICES", tmp_path),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=card),
    ):
        for mask, want in ((f"0,{1 << max(allowed):08x}", {max(allowed)}), ("00000000", allowed)):
            (tmp_path / "0000:8b:00.0/local_cpus").write_text(mask + "\n")
            with pci.near(torch.device("cuda", 0)):
                assert os.sched_getaffinity(0) == want
            assert os.sched_getaffinity(0) == allowed


def rates_among_real_ranks(transport):
    probe._known.clear()
    overlap.Runtime(transport=transport).close()  # which lets NCCL share the GPU
    with (
        mock.patch.object(Topology, "shares_gpus", False),
        overlap.Runtime(transport=transport) as runtime,
    ):
        case = Case().on(runtime)
        cases.assert_matches(cases.forward(case, cases.build(case, runtime))(), case, runtime)
        return runtime.transport.link.rates


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["peer", "host"])
def test_ranks_time_their_link_together_and_agree(pools, transport):
    first, second = pools(2, "cuda").run(rates_among_real_ranks, transport)
    assert first == second and min(first[:3]) > 0
