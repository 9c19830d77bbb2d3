"""What every implementation of the experts takes and gives.

    T tokens, R received rows, k picks a row, P picks in all
    H hidden, I intermediate, E local experts

A row's result is the sum over its picks of `down(activation(gate_up(x)) * weight)`. Weighting the
activation, and not the output, means that the output need not be kept for backward. Where the
activation has no gate, every 2I below is I.

A pass is an object that holds one call's tensors, and class methods that lower its work into a
launch plan. Those get a `Ref` of the object, `this`, so they cannot depend on a single call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from overlap.cuda import Plan, Stream, bucket
from overlap.experts.activation import SWIGLU, Activation, AnyActivation
from overlap.experts.lora import Adapter


class Form(NamedTuple):
    """What sets one kind of expert apart from another, beside its sizes."""

    #: None for an `OwnActivation`.
    activation: Activation | None = SWIGLU
    #: For each projection: whether its matrices lie in memory as [E, in, out], and have a bias.
    transposed: tuple[bool, bool] = (False, False)
    biased: tuple[bool, bool] = (False, False)
    #: The ranks of the two projections' LoRA adapters, with 0 for none. Empty without LoRA.
    lora_ranks: tuple[int, ...] = ()


class Kind(NamedTuple):
    """All that the choice of an implementation looks at."""

    device: torch.device
    dtype: torch.dtype
    #: E, H and I.
    sizes: tuple[int, ...]
    form: Form


class Weights(NamedTuple):
    """Some experts. A pass takes this rank's, in the rows' dtype.

    It also needs each tensor to be contiguous, or a matrix to be so when it is transposed.
    """

    gate_up: Tensor  # [E, 2I, H]
    down: Tensor  # [E, H, I]
    gate_up_bias: Tensor | None = None  # [E, 2I]
    down_bias: Tensor | None = None  # [E, H]
    activation: AnyActivation = SWIGLU
    #: What `Path.quantize` made of the two matrices, for a forward pass in FP8.
    quantized: tuple[Tensor, ...] = ()
    #: Empty, or the `Adapter` of `gate_up` and then that of `down`, with two Nones for none.
    lora: tuple[Any, ...] = ()

    @classmethod
    def of(
        cls, tensors: Sequence[Any], activation: AnyActivation, quantized: tuple[Tensor, ...] = ()
    ) -> "Weights":
        """The reverse of `tensors`."""
        return cls._make((*tensors[:4], activation, quantized, tuple(tensors[4:])))

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of their gradients."""
        return self.gate_up, self.down, self.gate_up_bias, self.down_bias, *self.lora

    def adapters(self) -> list[Adapter | None]:
        """That of `gate_up`, and that of `down`."""
        pairs = (self.lora[:2], self.lora[2:])
        return [Adapter(*pair) if pair and pair[0] is not None else None for pair in pairs]

    def kind(self) -> Kind:
        """It holds no tensor, and no code of a model's, which would keep the model alive."""
        gate_up, down, first_bias, down_bias, activation, _, lora = self
        form = Form(
            activation if isinstance(activation, Activation) else None,
            (not gate_up.is_contiguous(), not down.is_contiguous()),
            (first_bias is not None, down_bias is not None),
            lora and tuple([0 if a is None else a.shape[1] for a in lora[::2]]),
        )
        return tuple.__new__(Kind, (down.device, down.dtype, down.shape, form))  # in every call

    def map(self, change: Callable[[Tensor], Tensor]) -> "Weights":
        """The same experts with each tensor changed."""
        gate_up, down, first, second, activation, quantized, lora = self
        first = None if first is None else change(first)
        second = None if second is None else change(second)
        lora = lora and tuple(None if factor is None else change(factor) for factor in lora)
        return Weights(change(gate_up), change(down), first, second, activation, quantized, lora)


class Shape(NamedTuple):
    """All that lowering may know of a call."""

    dtype: torch.dtype
    #: The `spare` ones included.
    experts: int
    hidden: int
    intermediate: int
    top_k: int
    #: The number of this rank's first expert in its own tokens' ids.
    first_expert: int
    chunks: int
    #: How many of the batch's pieces make a chunk.
    pieces_each: int
    #: Whether any rows come from other ranks.
    receives: bool
    #: About how many rows a chunk has. It only sizes grids.
    rows: int
    form: Form = Form()
    #: How many of the experts, the last ones, are spare slots. Their tensors are a pass's `copies`.
    spare: int = 0
    #: Adds the wait for those to the plan, if it is not there yet.
    await_copies: Callable[[], None] = lambda: None
    #: For a backward pass: whether the slots are known to have no pick. It then gets no `copies`.
    idle_slots: bool = False

    @property
    def activation(self) -> Activation:
        """For an implementation that takes no `OwnActivation`."""
        assert self.form.activation is not None
        return self.form.activation

    @property
    def outputs(self) -> int:
        """Those of the first projection: 2I, or I."""
        return (1 + self.activation.gated) * self.intermediate


class Copies:
    """The tensors of a rank's spare slots, under the names that a pass has for its own experts'.

    Of the `weights`, only those that the pass `reads` are there. An empty slot holds anything.
    """

    def __init__(self, weights: Weights, grads: Sequence[Tensor | None] = (None,) * 4) -> None:
        self.weights, self.grads, self.adds = weights, grads, [0, 0]
        self.grad_gate_up, self.grad_down, self.grad_gate_up_bias, self.grad_down_bias = grads
        self.fp8: Any = None


class Bank(NamedTuple):
    """A run of experts whose tensors lie together. A product takes one launch for each."""

    first: int
    experts: int
    #: A `Ref` of what has those tensors: the pass, or its `copies`.
    tensors: Any = None


def banks(shape: Shape, this: Any) -> Iterator[Bank]:
    """The rank's own experts come first, so that the copies can arrive under their work."""
    own = shape.experts - shape.spare
    yield Bank(0, own, this)
    if shape.spare and not shape.idle_slots:
        shape.await_copies()
        yield Bank(own, shape.spare, this.copies)


class Split(NamedTuple):
    """A tensor with a row for each of this rank's own tokens, and one for the received rows."""

    own: Tensor
    received: Tensor | None = None


class Batch(NamedTuple):
    """Where one call's chunks are. A chunk's rows need only be there when that chunk is run."""

    tokens: int
    #: The first token of each piece, and then T.
    bounds: list[int]
    #: The same for the received rows, on the device. None if there are none.
    starts: Tensor | None
    #: The room for R, for P, and for the picks of one chunk. The last two are at least 1.
    rows: int
    picks: int
    chunk_picks: int
    #: If the host knows them: `starts`, and for each chunk how often each expert is picked.
    known_starts: list[int] | None = None
    counts: list[list[int]] | None = None
    #: If the room is, or might have been, a forecast: the tokens of all ranks.
    all_tokens: int = 0

    def slices(self, shape: Shape, chunk: int) -> tuple[slice, slice]:
        """A chunk's tokens and its received rows. It waits for the device if it has to."""
        first, end = chunk * shape.pieces_each, (chunk + 1) * shape.pieces_each
        tokens = slice(self.bounds[first], self.bounds[end])
        if self.starts is None:
            return tokens, slice(0, 0)
        starts = self.known_starts or self.starts.tolist()
        return tokens, slice(starts[first], max(starts[first], starts[end]))


def own_rows_only(weights: Weights, tokens: int, top_k: int) -> tuple[Shape, Batch]:
    """A call of one chunk in which no row has come from another rank."""
    _, dtype, (count, hidden, width), form = weights.kind()
    shape = Shape(dtype, count, hidden, width, top_k, 0, 1, 1, False, bucket(tokens), form)
    picks = max(1, tokens * top_k)
    return shape, Batch(tokens, [0, tokens], None, 0, picks, picks)


class Forward(ABC):
    """A forward pass. All its tensors are allocated here, on the caller's stream.

    The own tokens' `ids` are int64 and count all ranks' experts. The received rows' are int32 and
    count this rank's. Anything else is no pick, and a row with no pick gets zeros in `out`.
    """

    #: Whether it would wait for the device if the batch had no `counts`.
    wants_counts: ClassVar[bool]
    #: What the backward pass needs beside the batch, the rows and the weights.
    saved: tuple[Tensor, ...]

    def __init__(
        self,
        shape: Shape,
        weights: Weights,
        batch: Batch,
        x: Split,
        ids: Split,
        pick_weights: Split,
        out: Split,
        copies: Copies | None = None,
    ) -> None:
        self.shape, self.weights, self.batch, self.copies = shape, weights, batch, copies
        self.x, self.ids, self.pick_weights, self.out = x, ids, pick_weights, out
        self.allocate()

    @staticmethod
    def reads(weights: Weights) -> Weights:
        """What a copy of an expert needs for such a pass, with None for all else."""
        return weights

    @abstractmethod
    def allocate(self) -> None:
        """Make `saved`, and any scratch."""

    @abstractmethod
    def saved_for(self, batch: Batch) -> tuple[Tensor, ...]:
        """Views of `saved` that are as it would have been for the same call with less room.

        A recomputation may get another forecast, and must save tensors of the same shapes.
        """

    @classmethod
    @abstractmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        """Add a chunk's work. Chunks run in their order."""


class Backward(ABC):
    """A backward pass, for the gradients `grad` of the rows' results, in the form of `x`.

    `totals` has, for each of the two matrices, None or a tensor to which its gradient is added.
    """

    def __init__(
        self,
        shape: Shape,
        weights: Weights,
        batch: Batch,
        saved: Sequence[Tensor],
        x: Split,
        grad: Split,
        grad_x: Split,
        grad_pick_weights: Split,
        wanted: Sequence[bool],
        totals: Sequence[Tensor | None] = (None, None),
        copies: Copies | None = None,
    ) -> None:
        self.shape, self.weights, self.batch, self.saved = shape, weights, batch, saved
        self.copies = copies
        self.x, self.grad, self.grad_x, self.grad_pick_weights = x, grad, grad_x, grad_pick_weights
        self.adds = [int(total is not None) for total in totals]
        #: The gradients of `Weights.tensors()`, laid out as they are, or their `totals`. None if
        #: not `wanted`.
        self.grads: list[Tensor | None] = []
        each = zip_longest(weights.tensors(), wanted, totals, shape.form.transposed)
        for weight, want, total, transposed in each:
            if not want or weight is None or total is not None:
                self.grads.append(total)
            elif transposed:
                self.grads.append(weight.new_empty(weight.mT.shape).mT)
            else:
                self.grads.append(weight.new_empty(weight.shape))
        self.grad_gate_up, self.grad_down = self.grads[:2]
        self.grad_gate_up_bias, self.grad_down_bias = self.grads[2:4]
        self.allocate()

    @staticmethod
    def reads(weights: Weights, saved: Sequence[Tensor]) -> Weights:
        """As for a forward pass."""
        return weights

    @abstractmethod
    def allocate(self) -> None:
        """Make any scratch."""

    def returned(self) -> list[Tensor | None]:
        """The `grads`, without those that have been added to a total."""
        return [None if added else grad for grad, added in zip_longest(self.grads, self.adds)]

    @classmethod
    @abstractmethod
    def lower(cls, plan: Plan, stream: Stream, shape: Shape, this: Any, chunk: int) -> None:
        """Add a chunk's input gradients."""

    @classmethod
    @abstractmethod
    def lower_weight_grads(
        cls,
        plan: Plan,
        stream: Stream,
        shape: Shape,
        this: Any,
        wanted: Sequence[bool],
        scale: float,
    ) -> None:
        """Add the `wanted` weights' gradients, times `scale`, after every chunk.

        Those of one projection can be added apart from the other's.
        """
