"""A few small steps that launch every kernel between them: what to run under compute-sanitizer."""

from dataclasses import replace

import pytest
import torch

from overlap.cuda import kernel
from overlap.experiments.kernels import catalogue
from tests.cases import Case, matches

RAGGED = Case(tokens=(150,), hidden=264, intermediate=136)
FP8 = Case(tokens=(150,), hidden=256, intermediate=128, expert_dtype="fp8")
STEPS = [
    ({"transport": "host", "link_gb_s": 20, "dispatch_dtype": "fp8"}, RAGGED),
    ({"transport": "peer", "capacity_factor": 2, "gemm_tile": 128}, RAGGED),
    ({"transport": "host", "kernels": "portable"}, replace(RAGGED, hidden=131)),
    # In fp32, since racecheck aborts inside PyTorch's grouped_mm.
    ({"transport": "host", "kernels": "portable"}, replace(RAGGED, dtype=torch.float32)),
    ({"transport": "host"}, FP8),
]


def variant(source):
    """Whatever the number of ranks."""
    return source.entry, *(pair for pair in source.defines if pair[0] != "RANKS")


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_kernel_runs(monkeypatch):
    load, launched = kernel._load, set()

    def note_and_load(source, device):
        launched.add(variant(source))
        return load(source, device)

    monkeypatch.setattr(kernel, "_load", note_and_load)
    for settings, case in STEPS:
        matches({"device": "cuda", "mirror": 2, "chunks": 2, **settings}, case)
    every = [*catalogue("sm_90a").values(), *catalogue("sm_80").values()]
    assert {variant(one.source) for one in every} - launched == set()
