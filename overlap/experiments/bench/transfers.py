"""The bare dispatch and combine rates."""

from collections.abc import Iterator

import torch

from overlap import fp8
from overlap.config import Config
from overlap.errors import OverlapError
from overlap.experiments.bench.parts import Transfers
from overlap.experiments.bench.table import Row, Table
from overlap.experiments.bench.timing import Variant, interleave
from overlap.experiments.bench.workload import Tokens
from overlap.runtime import Runtime


def _check(tokens: Tokens, runtime: Runtime, experts: int) -> None:
    """Each rank scales the rows that it gets by its picks' weights, which sum to one."""
    got = runtime.dispatch(tokens.x, tokens.ids, tokens.weights, experts)
    rows = got.x * got.topk_weights.sum(1, keepdim=True)
    back = runtime.combine(rows.to(tokens.dtype), got)
    sent = fp8.rounded(tokens.x) if runtime.config.packs_rows(False) else tokens.x
    right = torch.allclose(back, sent, rtol=4 * torch.finfo(tokens.dtype).eps, atol=1e-5)
    if not all(runtime.engine.group.gather(right, "compare results")):
        raise OverlapError("dispatch and combine did not bring the tokens back")


def both_ways(size: int, device: torch.device) -> Variant:
    """Copy engines that move `size` bytes each way at once, neither waiting for the other."""
    here = torch.randint(256, (2, size), dtype=torch.uint8, device=device)
    there = torch.empty(2, size, dtype=torch.uint8, pin_memory=True)
    copies = (
        (torch.cuda.Stream(device), there[0], here[0]),
        (torch.cuda.Stream(device), here[1], there[1]),
    )

    def run() -> None:
        caller = torch.cuda.current_stream(device)
        for stream, target, source in copies:
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        for stream, *_ in copies:
            caller.wait_stream(stream)

    return run


@torch.no_grad()
def measure(config: Config, runtime: Runtime) -> Iterator[Table]:
    """Rates count the rows that go to other ranks, one way."""
    if runtime.transport.ranks == 1:
        return
    tokens, experts = Tokens(config, runtime), config.model.num_experts
    _check(tokens, runtime, experts)
    transfers = Transfers(tokens, runtime, experts)

    variants: dict[str, Variant] = {
        "dispatch": transfers.plan_and_dispatch,
        "combine": transfers.combine,
    }
    # Not for two hops, whose bytes cross the network too.
    if (
        runtime.device.type == "cuda"
        and runtime.transport.name == "host"
        and not runtime.config.link_gb_s
    ):
        variants["copy engines"] = both_ways(transfers.bytes["combine"], runtime.device)
    times = interleave(variants, config.bench, runtime)

    rows, summary, sms = [], {}, runtime.engine.lanes.comm_sms
    sizes = {**transfers.bytes, "copy engines": transfers.bytes["combine"]}
    rates = {name: timing.per_second(sizes[name] / 1e9) for name, timing in times.items()}
    for name, timing in times.items():
        figures = {"GB/s": rates[name]}
        if name != "copy engines":
            if sms:
                figures["GB/s per SM"] = figures["GB/s"] / sms
            if "copy engines" in times:
                summary[f"{name} / copy engines"] = rates[name] / rates["copy engines"]
        rows.append(Row(name, timing, figures))
    notes = [
        "Dispatch includes planning and packing. Rates count the rows for other ranks, one way."
    ]
    yield Table("transfers", "Transfers alone", rows, summary, notes)
