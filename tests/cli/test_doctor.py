from unittest import mock

import pytest
import torch.distributed as dist

from overlap.a2a.ops import Reference
from overlap.a2a.puts.gloo import GlooPort
from overlap.a2a.puts.hop import Signal
from overlap.config import Config
from overlap.experiments.doctor import Level, examine, machine
from overlap.experiments.doctor.finding import name_ranks


def test_alone_it_tries_a_mirror(overlap_command, device):
    status, output, _ = overlap_command("doctor", f"runtime.device={device}")
    assert status == 0, output
    for line in ("mirrored link:  exact", "layer:          matches", "torch 2.", "No problems"):
        assert line in output
    assert ("none of them shared" in output) == (device == "cuda")


def test_a_harmful_variable_fails_it_with_advice(overlap_command, monkeypatch):
    monkeypatch.setenv("NCCL_MIN_CTAS", "32")
    status, output, _ = overlap_command("doctor", "runtime.device=cpu")
    assert status == 1 and "PROBLEM environment:    NCCL_MIN_CTAS=32" in output
    assert "Unset it" in output


@pytest.mark.parametrize(("here", "noted"), [("4", False), ("2", True)])
def test_loopback_is_worth_a_note_only_if_ranks_may_be_elsewhere(monkeypatch, here, noted):
    for name, value in {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", here)
    assert any("keeps gloo on this" in found.text for found in machine.environment()) == noted


def test_a_runtime_that_cannot_start_still_gets_the_versions(overlap_command):
    status, output, _ = overlap_command("doctor", "runtime.device=cuda:99")
    assert status == 1 and "versions" in output and "PROBLEM runtime" in output


def findings_of(settings):
    return list(examine(Config.parse({"runtime": {**settings, "ranks_per_node": 2}})))


@pytest.mark.quick(settings="peer")
def test_it_rates_each_link(on_ranks, settings):
    findings, *others = on_ranks(4, findings_of)
    report = {finding.topic: finding.text for finding in findings}
    assert others == [[]] * 3 and Level.PROBLEM not in {finding.level for finding in findings}
    assert report["node 1"].startswith("ranks 2-3 on ")
    assert report["transport"].startswith(f"two-hop {settings['transport']}")
    assert "exact" in report["node link"] and "GB/s" in report["network link"]
    on_cpu = settings["device"] == "cpu"
    assert ("both are exact" if on_cpu else "kernels") in report["network"]


def examine_bad_puts(network, broken):
    put = GlooPort.put

    def faulty(port, stream, signal, given, exchange):
        put(port, stream, signal, given, exchange)
        if signal == broken and port.node == 1:
            given.window.bytes[given.runs[0].target :][:4096] = 1

    with mock.patch.object(GlooPort, "put", faulty):
        findings = findings_of({"device": "cpu", "network": network})
    return [(found.text, found.level) for found in findings if found.topic == "network"]


@pytest.mark.parametrize(
    ("network", "broken", "text", "level"),
    [
        ("auto", Signal.RESULTS, "corrupt rows by kernels", Level.NOTE),
        ("kernels", Signal.RESULTS, "corrupt rows by kernels", Level.PROBLEM),
        (
            "auto",
            Signal.PICKS,
            "network: kernels cannot run here: rank 2 could not reach the other nodes: the test "
            "payload from rank 0 came out corrupt. Set network: nccl to do without",
            Level.NOTE,
        ),
    ],
    ids=["unused", "in use", "at start-up"],
)
def test_it_warns_against_puts_that_go_wrong(pools, network, broken, text, level):
    assert pools(4, "cpu").run(examine_bad_puts, network, broken)[0] == [(text, level)]


def examine_a_bad_node():
    combine, versions, bad = Reference.combine, machine.versions(), dist.get_rank() == 2

    def spoil(sums):
        sums.x[:1] += 5 * bad

    def faulty(self, plan, stream, handshake, job, sums, *rest):
        combine(self, plan, stream, handshake, job, sums, *rest)
        plan.call(stream, spoil, sums)

    with (
        mock.patch.object(Reference, "combine", faulty),
        mock.patch.object(machine, "versions", lambda: versions | {"NCCL": f"2.{28 + bad}"}),
    ):
        findings = findings_of({"device": "cpu"})
    return [found[:2] for found in findings if found.level is Level.PROBLEM]


def test_it_finds_corrupt_rows_and_odd_versions(pools):
    problems = dict(pools(4, "cpu").run(examine_a_bad_node)[0])
    assert problems["node link"] == "corrupt rows on rank 2"
    assert problems["network link"] == "corrupt rows on ranks 0, 2"
    assert "disagree on NCCL" in problems["versions"] and "is off by" in problems["layer"]


def test_runs_of_ranks_are_named_briefly():
    assert name_ranks([8, 0, 1, 2, 3, 10, 11]) == "ranks 0-3, 8, 10-11"
