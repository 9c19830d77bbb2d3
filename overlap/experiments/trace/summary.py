"""A few lines on a traced step, from every rank's account of it."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from overlap.a2a.header import layer_name
from overlap.config import MAX_CHUNKS, RuntimeConfig
from overlap.experiments.loads import Balance
from overlap.experiments.trace.account import Account

#: A loss is worth naming from this share of the step on.
_NOTABLE = 0.1
#: Transfers that run for this share of a step set its length.
_LINK_BOUND = 0.8
_LAYERS_NAMED = 3


class Circumstances(NamedTuple):
    """How the step ran."""

    config: RuntimeConfig
    #: The SMs that were granted, which are 0 on a CPU.
    comm_sms: int
    chunks: int
    paired: bool
    pipelined: bool


@dataclass(frozen=True)
class Summary:
    """What `overlap.trace` found. As text, it is the lines that it prints.

    Attributes:
        step_ms: The length of the trace on the slowest rank.
        exposed_ms: The time in which a rank computed nothing and waited for rows; the ranks' mean.
        exposed_by_layer: The same by layer. -1 is `runtime.dispatch`, and -2 `runtime.experts`.
        host_wait_ms: About how long the device waited for the host, on the rank where it did most.
        slow_host: A rank whose host held the step up, or None.
        imbalance: The busiest rank's picks over the mean, as the layers' mean, with any copies.
        hot_rank: A rank with at least 1.25 times the mean load in some layer, or None.
        advice: What to try next.
    """

    step_ms: float
    exposed_ms: float = 0.0
    exposed_by_layer: dict[int, float] = field(default_factory=dict)
    host_wait_ms: float = 0.0
    slow_host: int | None = None
    imbalance: float = 1.0
    hot_rank: int | None = None
    advice: str = ""
    _lines: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        return "\n".join(self._lines)


def without_calls(step_ms: float) -> Summary:
    """Of a trace that saw no layer."""
    line = "No MoE layer ran in the trace. A CUDA graph's replay is not seen: trace an eager step."
    return Summary(step_ms, _lines=(line,))


class _Finding(NamedTuple):
    text: str
    #: About how many milliseconds of the step it costs, and what to try against that.
    cost: float = 0.0
    advice: str = ""
    rank: int | None = None


def _against_traffic(how: Circumstances, link_share: float) -> str:
    config = how.config
    if config.schedule == "serial":
        return 'schedule="paired", since the serial schedule hides nothing'
    if not how.paired:
        more = f"chunks={min(max(4, 2 * how.chunks), MAX_CHUNKS)}"
        if config.schedule == "chunked":
            return f'schedule="paired" with overlap.forward_backward, or {more}'
        return f"{more}, or several micro-batches in overlap.forward_backward"
    if link_share < _LINK_BOUND:
        return f"chunks={2 * how.chunks if how.chunks < 4 else 2}, since the link is often idle"
    options = [f"comm_sms={how.comm_sms + 4}"] * bool(how.comm_sms)
    options += ['dispatch_dtype="fp8"'] * (config.dispatch_dtype != "fp8")
    return f"{', or '.join(options) or 'a smaller ep_size'}, since transfers fill the step"


def _traffic(
    accounts: Sequence[Account], by_layer: dict[int, float], step: float, how: Circumstances
) -> _Finding:
    if not by_layer:
        return _Finding("none. A rank that holds all the experts sends nothing.")
    total, worst = sum(by_layer.values()), sorted(by_layer, key=by_layer.__getitem__, reverse=True)
    layers = ", ".join(f"{layer_name(n)} ({by_layer[n]:.1f} ms)" for n in worst[:_LAYERS_NAMED])
    text = f"{total:.1f} ms, {total / step:.0%} of the step; most in {layers}."
    link_share = statistics.fmean(one.transfers for one in accounts) / step
    return _Finding(text, total, _against_traffic(how, link_share))


def _stands_out(values: dict[int, float]) -> tuple[int, float]:
    """The rank with the most, and how much more that is than the others' median."""
    rank = max(values, key=values.__getitem__)
    return rank, values[rank] - statistics.median(
        [v for r, v in values.items() if r != rank] or [0]
    )


def _host(accounts: dict[int, Account], step: float, how: Circumstances) -> _Finding:
    rank, excess = _stands_out({rank: one.host_wait for rank, one in accounts.items()})
    most, several = accounts[rank].host_wait, len(accounts) > 1
    text = f"about {most:.1f} ms, {most / step:.0%} of the step{f', on rank {rank}' * several}."
    if how.pipelined and not how.comm_sms:
        return _Finding(f"{text} On a CPU that includes waiting for the other stages.")
    look = "look at what its host does between the layers, such as loading data or logging"
    if excess >= _NOTABLE * step and several:
        return _Finding(
            f"{text} Rank {rank} has a slow host.", excess, f"rank {rank}: {look}", rank
        )
    late, longer = _stands_out({rank: one.other_layers for rank, one in accounts.items()})
    if longer >= _NOTABLE * step and several and not how.pipelined:
        text += f" Rank {late} is slow: it spends {longer:.1f} ms more outside the MoE layers."
        return _Finding(text, longer, f"rank {late}: {look}, and at its share of the batch", late)
    if most < _NOTABLE * step:
        return _Finding(text, most)
    fewer = "chunks=1, or " * (how.chunks > 1)
    advice = f"{fewer}larger micro-batches, and less work on the host between the layers"
    return _Finding(f"{text} The host is slow.", most, advice, rank)


def _load(found: Balance, accounts: Sequence[Account], config: RuntimeConfig) -> _Finding:
    if (rank := found.hot_rank) is None:
        return _Finding(str(found))
    if config.mirror and config.mirror_rank is None:
        waits = 'A mirror does not wait for it; a cluster would. mirror_rank="busiest" plays it.'
        return _Finding(f"{found} {waits}", rank=rank)
    cost = (found.imbalance - 1) * statistics.fmean(one.experts for one in accounts)
    advice = "balancing the router (bias_step or balance_loss), or a smaller ep_size"
    advice = f"spare_experts={found.better[0]}, or {advice}" if found.better else advice
    return _Finding(str(found), cost, advice, rank)


def summarize(accounts: dict[int, Account], loads: Balance, how: Circumstances) -> Summary:
    """From the accounts by rank."""
    every = list(accounts.values())
    step, by_layer = max(one.step for one in every), defaultdict[int, float](float)
    for one in every:
        for layer, ms in one.exposed.items():
            by_layer[layer] += ms / len(every)
    traffic, host = _traffic(every, by_layer, step, how), _host(accounts, step, how)
    load = _load(loads, every, how.config)

    # Waiting for a slow or a hot rank shows as exposed traffic too, so those causes come first.
    causes = sorted((host, load), key=lambda finding: finding.cost, reverse=True)
    notable = [one for one in (*causes, traffic) if one.advice and one.cost >= _NOTABLE * step]
    if notable and traffic.cost > 2 * sum(one.cost for one in causes):
        advice = traffic.advice
    elif notable:
        advice = notable[0].advice
    elif by_layer and how.comm_sms > 2 and how.config.partition != "off":
        advice = f"comm_sms={max(2, how.comm_sms // 4 * 2)}, which leaves the experts more SMs"
    else:
        advice = "nothing in particular, since little time is lost"

    where = f" on the slowest of {len(every)} ranks" * (len(every) > 1)
    lines = (
        f"Step: {step:.1f} ms{where}.",
        f"Exposed traffic: {traffic.text}",
        f"Waiting for the host: {host.text}",
        f"Load: {load.text}",
        f"Try: {advice}. overlap.tune searches the settings.",
        *["These are CPU ranks, where no transfer runs beside the maths."] * (not how.comm_sms),
    )
    return Summary(
        step, sum(by_layer.values()), dict(by_layer), max(one.host_wait for one in every),
        host.rank, loads.imbalance, load.rank, advice, lines,
    )  # fmt: skip
