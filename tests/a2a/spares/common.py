"""Uneven routing, and a mirror that plays one rank of it."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from overlap.config import Config
from overlap.experiments import routing
from overlap.experiments.bench.workload import Workload
from overlap.runtime.automatic import Automatic
from tests.ranks import shared_runtime

GRANITE = np.load(routing._SHIPPED / "granite.npz")["ids"].astype(np.int64)


def copies_always_pay():
    """As on a CPU. On a GPU no copy would pay for the tests' few tokens."""
    return mock.patch.object(Automatic, "least_picks_of_a_copy", lambda _: 1)


def hot(case):
    """Every token picks expert 0."""
    return replace(case, picks=tuple((0, other) for other in (1, case.experts - 2, 1, -1)))


def workload_of(runtime, case):
    dtype = "bf16" if runtime.device.type == "cuda" else "fp32"
    model = {"hidden_size": case.hidden, "intermediate_size": case.intermediate, "dtype": dtype}
    model |= {"num_experts": case.experts, "top_k": case.top_k, "expert_dtype": case.expert_dtype}
    workload = Workload(
        Config.parse({"model": model, "bench": {"tokens": case.tokens[0]}}), runtime
    )
    workload.ids = case.on(runtime).inputs(0)[1].to(runtime.device)
    return workload


def played_rank_matches(settings, case):
    """Returns the picks that it has computed."""
    runtime = shared_runtime(**settings)
    workload, before = workload_of(runtime, case), runtime.counters.picks_computed
    workload.check({"the played rank": workload.ours(runtime)})
    runtime.check()
    return runtime.counters.picks_computed - before


def same_bits(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)
