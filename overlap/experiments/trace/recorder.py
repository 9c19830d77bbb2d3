"""Records a step on this rank, and then collects every rank's record of it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from overlap.experiments import timeline
from overlap.experiments.loads import Loads, Slots, balance
from overlap.experiments.trace.account import Account, account_on
from overlap.experiments.trace.summary import (
    Circumstances,
    Summary,
    summarize,
    without_calls,
)
from overlap.runtime.engine import Engine
from overlap.schedulers import Span, recording

#: How long a rank waits to see whether the others have traced the step too.
_PATIENCE_SECONDS = 10.0


class _Record(NamedTuple):
    rank: int
    spans: list[Span]
    account: Account
    loads: Loads


class Recording:
    """What `overlap.trace` gives. Its `summary` is there once the context has ended."""

    summary: Summary

    def __init__(self) -> None:
        self._engine: Engine | None = None
        self._timelines: dict[str, list[Span]] = {}
        #: Whether it has every rank's record, or only this one's.
        self._shared = False

    @contextmanager
    def recording(self, device: torch.device) -> Iterator[None]:
        """Ranks that come to its end together then have each other's records."""
        with recording(device) as trace:
            yield
        spans = trace.spans()
        if not trace.calls:
            self.summary, self._timelines = without_calls(spans[-1].end), {"this rank": spans}
            return
        self._engine = engine = trace.calls[0].owner
        group, calls = engine.group, [call for call in trace.calls if call.owner is engine]
        engine.check()
        records = [_Record(group.rank, spans, account_on(engine, spans), Loads.of(engine, calls))]
        self._shared = group.size == 1 or (
            not engine.closed
            and group.health.all_come(min(_PATIENCE_SECONDS, group.health.timeout / 2))
        )
        if self._shared:
            records = group.gather(records[0], "collect the traces")
        else:
            warnings.warn(
                f"the trace has only rank {group.rank}, since not all ranks have ended one within "
                "seconds of it. To compare the ranks, trace the same step on all of them",
                stacklevel=1,
            )
        chunks = 1 + max(int(n) for s in spans for n in ("0", *s.name.split()) if n.isdigit())
        sms, pipelined = engine.partition.comm_sms, engine.pipeline is not None
        how = Circumstances(engine.config, sms, chunks, trace.paired, pipelined)
        self._timelines = {f"rank {one.rank}": one.spans for one in records}
        loads = balance([one.loads for one in records], Slots.of(engine))
        self.summary = summarize({one.rank: one.account for one in records}, loads, how)

    def publish(self, path: Path) -> None:
        """Print the summary and write the file: on rank 0, or on a rank that has traced alone."""
        engine = self._engine if self._shared else None

        def write() -> None:
            if engine is None or engine.group.rank == 0:
                print(self.summary)
                path.parent.mkdir(parents=True, exist_ok=True)
                timeline.write(path, self._timelines, str(self.summary))
                print(f"Wrote {path}, which https://ui.perfetto.dev opens")

        write() if engine is None else engine.group.together(write, "write the trace")
