"""A few small steps that launch every kernel between them: what to run under compute-sanitizer."""

import importlib
from dataclasses import replace

import pytest
import torch

import overlap
from overlap.a2a import probe
from overlap.cuda import kernel
from overlap.experiments.kernels import catalogue
from overlap.experts.hopper import quantizers
from overlap.router import fused
from tests.a2a.spares.common import copies_always_pay, hot, played_rank_matches
from tests.cases import Case, matches
from tests.ranks import close_runtimes, shared_runtime

RAGGED = Case(tokens=(150,), hidden=264, intermediate=136)
FP8 = Case(tokens=(150,), hidden=256, intermediate=128, expert_dtype="fp8")
STEPS = [
    ({"transport": "host", "link_gb_s": 20, "dispatch_dtype": "fp8"}, RAGGED),
    ({"transport": "host", "link_gb_s": 20, "mover": "copy_engines"}, RAGGED),
    ({"transport": "peer", "capacity_factor": 2, "gemm_tile": 128}, RAGGED),
    ({"transport": "host", "kernels": "portable"}, replace(RAGGED, hidden=131)),
    # In fp32, since racecheck aborts inside PyTorch's grouped_mm.
    ({"transport": "host", "kernels": "portable"}, replace(RAGGED, dtype=torch.float32)),
    ({"transport": "peer"}, replace(RAGGED, bias=True)),
    ({"transport": "peer", "kernels": "portable"}, replace(RAGGED, bias=True)),
    ({"transport": "host"}, FP8),
    # So large that both FP8 products fill each stage again.
    ({"transport": "peer", "chunks": 1}, replace(FP8, tokens=(1100,), hidden=768)),
]


def variant(source):
    """Whatever the number of ranks."""
    return source.entry, *(pair for pair in source.defines if pair[0] != "RANKS")


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_kernel_runs(monkeypatch):
    load, launched = kernel.load, set()

    def note_and_load(source, device):
        launched.add(variant(source))
        return load(source, device)

    monkeypatch.setattr(kernel, "load", note_and_load)
    # Under racecheck, timing a link with the usual rows takes minutes.
    for name, value in {"_STAGED_ROWS": 16, "_DIRECT_ROWS": 16, "_known": {}}.items():
        monkeypatch.setattr(probe, name, value)
    # Kernels are loaded when a plan is lowered, so none may be left from another test.
    close_runtimes()
    fused._plan.cache_clear()
    quantizers._weights_plan.cache_clear()
    importlib.import_module("overlap.experts.convert")._plans.clear()
    for settings, case in STEPS:
        matches({"device": "cuda", "mirror": 2, "chunks": 2, "mover": "sms", **settings}, case)
    for kernels, case in (("auto", FP8), ("portable", RAGGED)):
        uneven = {"mirror": 4, "transport": "peer", "mirror_rank": 3, "spare_experts": 2}
        with copies_always_pay():
            played_rank_matches({"device": "cuda", "kernels": kernels, **uneven}, hot(case))
    routing = {"groups": 4, "top_groups": 2, "balance_loss": 0.1, "dtype": torch.bfloat16}
    layer = overlap.MoE(64, 32, 12, 3, shared_runtime(), shared_experts=1, **routing)
    (layer(torch.randn(70, 64).cuda().bfloat16()).sum() + layer.balance_loss()).backward()
    with torch.no_grad():
        layer(torch.randn(2, 64).cuda().bfloat16())
    every = [*catalogue("sm_90a").values(), *catalogue("sm_80").values()]
    assert {variant(one.source) for one in every} - launched == set()
