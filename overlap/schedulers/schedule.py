"""A schedule is data: steps in the order in which they are issued, with their dependencies."""

from dataclasses import dataclass
from enum import Enum

from overlap.sm_partition import Lane


class Phase(Enum):
    """The kinds of work. A backward pass has a forward one's, and the weight gradients."""

    #: Attention and all else between two MoE layers. The model queues it, and not the executor.
    DENSE = "dense layers"
    SHARED_EXPERT = "shared expert"
    DISPATCH = "dispatch"
    #: The host's: it makes the tensors that the later steps need. It may wait for the counts.
    ALLOCATE = "allocate"
    #: The second half of a dispatch, where rows have stopped half way.
    RECEIVE = "receive"
    EXPERTS = "experts"
    COMBINE = "combine"
    WEIGHT_GRADS = "weight gradients"
    #: With spare experts: the weights go to their copies, and the copies' gradients come back.
    COPY_WEIGHTS = "weights to the copies"
    COPY_GRADS = "gradients from the copies"


@dataclass(frozen=True)
class Step:
    """A phase of one chunk. Steps of one lane run in their order, so `after` names only others."""

    lane: Lane
    phase: Phase
    #: None for a phase that covers all the chunks.
    chunk: int | None
    #: Positions in the schedule.
    after: tuple[int, ...] = ()
    #: In a pair of micro-batches: whose step it is, and in which of that side's turns it is issued.
    backward: bool = False
    turn: int = 0
    #: For weight gradients that are taken apart: 0 is `gate_up`'s, and 1 `down`'s.
    projection: int | None = None

    def name(self, backward: bool) -> str:
        """For a timeline, in a pass of the given kind."""
        return self._named(Phase.DISPATCH if self.phase is Phase.RECEIVE else self.phase, backward)

    def _named(self, phase: Phase, backward: bool) -> str:
        chunk = "" if self.chunk is None else f" {self.chunk}"
        chunk += "" if self.projection is None else (" of gate_up", " of down")[self.projection]
        return "backward " * backward + phase.value + chunk

    def __str__(self) -> str:
        return self._named(self.phase, self.backward)


Schedule = tuple[Step, ...]
