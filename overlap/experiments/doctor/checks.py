"""The doctor's checks, in order."""

import socket
import warnings
from collections.abc import Iterator

from overlap.config import Config
from overlap.distributed import rendezvous
from overlap.errors import ConfigError, ExchangeError, OverlapError
from overlap.experiments.doctor import machine, trials
from overlap.experiments.doctor.finding import Finding, Level, merge, name_ranks
from overlap.runtime import Runtime

_NETWORK_ADVICE = (
    "See that every rank runs and can reach the others. With several network interfaces, name the "
    "right one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME; NCCL_DEBUG=INFO says more"
)


def examine(config: Config) -> Iterator[Finding]:
    """Every rank calls it. Rank 0 gets the findings of all; another only gets its own failure."""
    if rendezvous.size() == 1 and not config.runtime.mirror:
        # So that the kernels and the link to the host are tried all the same.
        transport = config.runtime.transport.replace("collective", "auto")
        alone = {
            "mirror": 2,
            "ranks_per_node": None,
            "ep_size": None,
            "pp_size": None,
            "transport": transport,
            "mover": config.runtime.mover.replace("auto", "sms"),
        }
        config = config.updated({f"runtime.{key}": value for key, value in alone.items()})
    # Before the runtime is made, which adds to the environment.
    own = [*machine.software(), *machine.gpus(config.runtime.device), *machine.environment()]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            # Rows must arrive exactly. And left to `auto`, calls this small would use no lanes.
            chunks = 2 if config.runtime.chunks == "auto" else config.runtime.chunks
            exact = {"dispatch_dtype": "auto", "mirror_rank": None}
            runtime = Runtime(**config.runtime.keywords(**exact, chunks=chunks))
    except (OverlapError, RuntimeError) as error:
        yield from own
        yield _failure(error)
        return

    own += [Finding("warning", str(warning.message), Level.NOTE) for warning in caught]
    try:
        with runtime:
            for finding in _together(config, runtime, own):
                if runtime.rank == 0:
                    yield finding
    except (OverlapError, RuntimeError) as error:
        yield _failure(error)


def _failure(error: Exception) -> Finding:
    advice = "Correct the setting" if isinstance(error, ConfigError) else ""
    if isinstance(error, ExchangeError):
        advice = _NETWORK_ADVICE
    return Finding(f"runtime on {socket.gethostname()}", str(error), Level.PROBLEM, advice)


def _together(config: Config, runtime: Runtime, own: list[Finding]) -> Iterator[Finding]:
    def everyones(*findings: Finding) -> list[Finding]:
        return merge(runtime.engine.group.gather(findings, "report"))

    yield from everyones(*own)
    try:
        runtime.engine.group.require_same(machine.versions())
    except ConfigError as error:
        yield Finding("versions", str(error), Level.PROBLEM, "Install the same on every node")

    topology, transport = runtime.engine.topology, runtime.transport
    started = rendezvous.launcher() or "no launcher"
    text = f"{runtime.world_size} on {runtime.device.type}, started by {started}"
    if runtime.config.mirror:
        text += f", which plays one of {runtime.config.mirror} mirrored ranks"
    elif runtime.ep_size < runtime.world_size:
        text += f", in expert groups of {runtime.ep_size}"
    yield Finding("ranks", text)
    for number, node in enumerate(topology.by_node(range(runtime.world_size))):
        hosts = ", ".join(dict.fromkeys(topology.seats[rank].host for rank in node))
        yield Finding(f"node {number}", f"{name_ranks(node)} on {hosts}")
    yield from everyones(
        Finding("partition", str(runtime.partition)),
        Finding("transport", f"{transport.name}, {transport.ops.name} kernels: {transport.reason}"),
        *([Finding("link", str(transport.link))] if transport.link else ()),
    )
    yield from trials.links(runtime)
    yield from everyones(trials.layer(config, runtime), _budget(runtime))
    if topology.spans_nodes:
        yield from everyones(trials.networks(runtime))


def _budget(runtime: Runtime) -> Finding:
    """Whether the kernels that have just run kept to their lanes."""
    used = runtime.partition.sms_used()
    if runtime.partition.mode != "green" or not any(used.values()):
        return Finding("SMs", "no budget is enforced")
    text = f"our kernels ran on {len(used['comm'])} comm and {len(used['compute'])} compute SMs"
    if shared := used["comm"] & used["compute"]:
        advice = "Update the driver, and report this"
        return Finding("SMs", f"{text}, {len(shared)} of them shared", Level.PROBLEM, advice)
    return Finding("SMs", f"{text}, none of them shared")
