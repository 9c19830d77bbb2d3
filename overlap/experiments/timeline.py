"""Timelines of real steps, and the file that Perfetto opens."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from overlap.files import replace_file
from overlap.runtime import Runtime
from overlap.schedulers import Span, recording

TRACE_FILE = "trace.json"


def of(step: Callable[[], object], runtime: Runtime) -> list[Span]:
    """This rank's, for a step that follows another, so that the host is ahead as it usually is."""
    runtime.engine.group.gather(None, "start a trace")
    step()
    with recording(runtime.device) as trace:
        step()
    runtime.check()
    return trace.spans()


def write(path: Path, timelines: Mapping[str, Sequence[Span]]) -> None:
    """In Chrome's trace format: each timeline is a process, and each track a thread."""
    events: list[dict[str, object]] = []
    for process, (title, spans) in enumerate(timelines.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        for thread, track in enumerate(sorted({span.track for span in spans}), 100 * process):
            place = {"pid": process, "tid": thread}
            events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
            events += [
                {"ph": "X", "name": name, **place, "ts": start * 1e3, "dur": (end - start) * 1e3}
                for on, name, start, end in spans
                if on == track
            ]
    replace_file(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
