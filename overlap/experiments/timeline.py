"""Timelines of real steps, and the file that Perfetto opens."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from overlap.files import replace_file
from overlap.runtime import Runtime
from overlap.schedulers import Span, recording
from overlap.schedulers.tracing import Trace

TRACE_FILE = "trace.json"
#: How often `of` runs the step.
STEPS = 2


def traced(step: Callable[[], object], runtime: Runtime) -> Trace:
    """This rank's, for a step that follows another, so that the host is ahead as it usually is."""
    runtime.engine.group.gather(None, "start a trace")
    step()
    with recording(runtime.device) as trace:
        step()
    runtime.check()
    return trace


def of(step: Callable[[], object], runtime: Runtime) -> list[Span]:
    """The spans of that."""
    return traced(step, runtime).spans()


def _event(span: Span) -> dict[str, object]:
    times = {"ts": span.start * 1e3, "dur": (span.end - span.start) * 1e3}
    facts = {"layer": span.layer, "host_wait_ms": round(span.host_wait, 3) or None}
    known = {name: value for name, value in facts.items() if value is not None}
    return {"ph": "X", "name": span.name, **times, "args": known}


def write(path: Path, timelines: Mapping[str, Sequence[Span]], summary: str = "") -> None:
    """In Chrome's trace format: each timeline is a process, and each track a thread."""
    events: list[dict[str, object]] = []
    for process, (title, spans) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for thread, track in enumerate(sorted({span.track for span in spans}), 100 * process):
            place = {"pid": process, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
            events += [_event(span) | place for span in spans if span.track == track]
    notes = {"otherData": {"summary": summary}} if summary else {}
    replace_file(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms", **notes}))
