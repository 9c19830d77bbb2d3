"""Adds the kernels in this folder to a launch plan."""

import functools
import math
from ctypes import c_int, c_int64, c_void_p
from typing import Any

import numpy as np
import torch

from overlap.a2a.ops import READS_PER_WRITE, Handshake, Kernels
from overlap.a2a.ops.kernels import HANDSHAKE, struct_of, summing_grid
from overlap.a2a.spares.ops import Move, Planning
from overlap.config import MAX_FANOUT
from overlap.cuda import ELEMENTS, Plan, Source, Stream, fields_of

_THREADS = 256
#: Enough for a warp to keep all its loads in flight, with two rows or with eight.
_SUM_SLICE_BYTES = 9 * 2**10

_COPIES = (
    "copies",
    struct_of(
        *fields_of(c_void_p, "table own"),
        ("pools", c_void_p * MAX_FANOUT),
        ("bytes", c_int64),
        *fields_of(c_int, "ranks rank local slots"),
    ),
)
_PlanArgs = struct_of(
    HANDSHAKE,
    *fields_of(c_void_p, "counts table"),
    *fields_of(c_int, "source_stride ranks local slots turn least"),
)
_AssignArgs = struct_of(
    *fields_of(c_void_p, "ids table physical"),
    *fields_of(c_int, "tokens top_k ranks local slots first_token"),
)
_LendArgs = struct_of(HANDSHAKE, _COPIES, *fields_of(c_int, "slice_bytes paced"))
_CollectArgs = struct_of(HANDSHAKE, _COPIES, ("slice_bytes", c_int))

PLAN = Source("a2a/spares/plan.cu", "plan", _PlanArgs)
ASSIGN = Source("a2a/spares/assign.cu", "assign", _AssignArgs)


@functools.cache
def lend_source(bulk: bool, unit: int) -> Source:
    """The variant of `lend.cu`."""
    return Source("a2a/spares/lend.cu", "lend", _LendArgs, (("BULK", int(bulk)), ("UNIT", unit)))


@functools.cache
def collect_source(dtype: torch.dtype, unit: int) -> Source:
    """The variant of `collect.cu`."""
    defines = (("ELEMENT", ELEMENTS[dtype]), ("UNIT", unit))
    return Source("a2a/spares/collect.cu", "collect", _CollectArgs, defines)


def _copies(job: Move, table: Any, lent: Any) -> dict[str, Any]:
    pools = [lent.pools.addresses[rank] + job.part.offset for rank in range(job.sizes.ranks)]
    places = {"table": table, "own": lent.addresses[job.number], "pools": pools}
    return {**places, "bytes": job.part.bytes, "rank": job.rank, **job.sizes._asdict()}


class SpareKernels:
    """Implements `SpareOps`, with the movers of the rows' kernels."""

    def __init__(self, rows: Kernels) -> None:
        self._rows = rows

    def plan(
        self,
        plan: Plan,
        stream: Stream,
        handshake: Handshake,
        how: Planning,
        counts: np.ndarray,
        assignment: Any,
    ) -> None:
        sizes = how.sizes
        plan.launch(
            PLAN, stream, blocks=1, threads=_THREADS,
            shared_bytes=8 * sizes.ranks * (sizes.local + 1),
            handshake=handshake, counts=counts, table=assignment.table,
            source_stride=counts.strides[0] // 8, **sizes._asdict(), turn=how.turn, least=how.least,
        )  # fmt: skip

    def assign(self, plan: Plan, stream: Stream, how: Planning, assignment: Any) -> None:
        plan.launch(
            ASSIGN, stream, blocks=2 * stream.sms, threads=_THREADS,
            ids=assignment.ids, table=assignment.table, physical=assignment.physical,
            tokens=assignment.tokens, top_k=how.top_k, **how.sizes._asdict(),
            first_token=assignment.first_token,
        )  # fmt: skip

    def lend(
        self, plan: Plan, stream: Stream, handshake: Handshake, job: Move, table: Any, lent: Any
    ) -> None:
        unit = 16 if job.part.bytes % 16 == 0 else math.gcd(job.part.bytes, 4)
        bulk, grid = self._rows.copying_grid(stream, unit, job.part.bytes, job.in_flight, True)
        plan.launch(
            lend_source(bulk, unit), stream, **grid, handshake=handshake,
            copies=_copies(job, table, lent), paced=job.in_flight > 0,
        )  # fmt: skip

    def collect(
        self, plan: Plan, stream: Stream, handshake: Handshake, job: Move, table: Any, lent: Any
    ) -> None:
        dtype, size, _ = job.part
        unit, slices = dtype.itemsize if size % 16 else 16, -(-size // _SUM_SLICE_BYTES)
        grid = summing_grid(stream, unit, slices, size, READS_PER_WRITE * job.in_flight)
        plan.launch(
            collect_source(dtype, unit), stream, **grid, handshake=handshake,
            copies=_copies(job, table, lent), slice_bytes=_SUM_SLICE_BYTES,
        )  # fmt: skip
