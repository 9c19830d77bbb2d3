"""The experts as two custom ops, so that `torch.compile` needs no graph break for them.

To the compiler they have fixed shapes, whatever the routing. The forward op makes the eager call,
in an autograd graph of its own, and returns a **ticket** for that graph. The compiled graph saves
the ticket, and the backward op redeems it. When the ticket is freed, so is all that the call keeps.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks
from torch.distributed.tensor import DTensor

from overlap._torch_private import autograd_inside_an_op, saved_tensors_are_offloaded
from overlap.errors import InputError
from overlap.experts import Activation, Weights
from overlap.runtime.address import Address, owner_at
from overlap.runtime.run import run_experts
from overlap.runtime.sharding import Sharded, local
from overlap.runtime.tensor_parallel import Share

#: The name of a module's `Address`.
ADDRESS = "_overlap_address"


class _Inputs:
    """Keeps an op's inputs out of what a call saves.

    The compiler may reuse their memory, and compute them again for the backward op. So the call
    saves only their positions, and its backward pass reads those of that op.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    def pack(self, saved: Tensor) -> Tensor | int:
        memory = saved.untyped_storage().data_ptr()
        shared = [
            at for at, one in enumerate(self.tensors) if one.untyped_storage().data_ptr() == memory
        ]
        for at in shared:
            if _layout(self.tensors[at]) == _layout(saved):
                return at
        return saved.detach().clone() if shared else saved.detach()

    def unpack(self, packed: Tensor | int) -> Tensor:
        return self.tensors[packed] if isinstance(packed, int) else packed


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class _Graph(NamedTuple):
    """One call's."""

    output: GradientEdge
    leaves: list[GradientEdge]
    inputs: _Inputs
    #: Whether it ends with its backward pass, since a hook may replace the ticket by a copy.
    outlives_ticket: bool


_graphs: dict[int, _Graph] = {}
_tickets = itertools.count()


def _run(
    owner: Any,
    ids: Tensor,
    inputs: list[Tensor],
    present: list[bool],
    function: str,
    numbers: list[float],
    casts: bool,
) -> Tensor:
    x, topk_weights, *tensors = inputs
    slots = [tensors.pop(0) if there else None for there in present]
    if function:
        pairs = zip(Activation()[1:], numbers, strict=True)
        activation: Any = Activation._make([function, *(type(like)(one) for like, one in pairs)])
    else:
        activation = Sharded.on(owner).activation
    weights = Weights.of(slots[:4], activation)
    shared = Weights.of(slots[4:], activation) if slots[4:] else None
    module = owner if isinstance(owner, nn.Module) else owner.layer_of(weights)
    with torch.autocast(x.device.type, x.dtype if casts else None, casts, cache_enabled=False):
        return run_experts(module, x, ids, topk_weights, weights, shared)


@torch.library.custom_op("overlap::experts", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _experts(
    address: Tensor,
    ids: Tensor,
    inputs: list[Tensor],
    wanted: list[bool],
    present: list[bool],
    function: str,
    numbers: list[float],
    casts: bool,
) -> tuple[Tensor, Tensor]:
    """`inputs` are x, the picks' weights, and those of the experts' tensors that are `present`.

    `function` and `numbers` are the fields of the `Activation`. With none, the owner has its own.
    """
    owner, number = owner_at(address), next(_tickets)
    ticket = torch.tensor([number], device="cpu")
    if not any(wanted):
        with torch.no_grad():
            return _run(owner, ids, inputs, present, function, numbers, casts), ticket
    kept, offloaded = _Inputs([ids, *inputs]), saved_tensors_are_offloaded()
    with autograd_inside_an_op(), saved_tensors_hooks(kept.pack, kept.unpack):
        given = [t.detach().requires_grad_(want) for t, want in zip(inputs, wanted, strict=True)]
        y = _run(owner, ids, given, present, function, numbers, casts)
        leaves = [one for one in given if one.requires_grad]
        edges = list(map(get_gradient_edge, leaves))
        _graphs[number] = _Graph(get_gradient_edge(y), edges, kept, offloaded)
    kept.tensors = ()
    for leaf in leaves:  # the graph holds these, and must not hold their memory
        leaf.data = leaf.new_empty(0)
    if not offloaded:
        weakref.finalize(ticket.untyped_storage(), _graphs.pop, number).atexit = False
    return y.detach(), ticket


@_experts.register_fake
def _(address: Tensor, ids: Tensor, inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), address.new_empty(1)


@torch.library.custom_op(
    "overlap::experts_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _experts_backward(
    ticket: Tensor, grad: Tensor, ids: Tensor, inputs: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    """The gradients of those `inputs` that are `wanted`."""
    if (graph := _graphs.get(int(ticket))) is None:
        raise InputError(
            "what this compiled call had saved is gone, since a hook has replaced its saved "
            "tensors by copies. Let the hook leave CPU tensors as they are"
        )
    if graph.outlives_ticket:
        del _graphs[int(ticket)]
    graph.inputs.tensors = [tensor.detach() for tensor in (ids, *inputs)]
    try:
        with autograd_inside_an_op():
            grads = torch.autograd.grad([graph.output], graph.leaves, [grad], retain_graph=True)
    finally:
        graph.inputs.tensors = ()
    return [one.contiguous() for one in grads]


@_experts_backward.register_fake
def _(
    ticket: Tensor, grad: Tensor, ids: Tensor, inputs: list[Tensor], wanted: list[bool]
) -> list[Tensor]:
    return [t.new_empty(t.shape) for t, want in zip(inputs, wanted, strict=True) if want]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, ids, tensors, ctx.wanted, *_ = inputs
    ctx.save_for_backward(output[1], ids, *tensors)


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    ticket, ids, *tensors = ctx.saved_tensors
    grads = iter(_experts_backward(ticket, grad, ids, tensors, ctx.wanted))
    return None, None, [next(grads) if want else None for want in ctx.wanted], *[None] * 5


_experts.register_autograd(_backward, setup_context=_save)


def traced(
    address: Address,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    shared: Weights | None = None,
) -> Tensor:
    """What the compiler sees of a call."""
    casts = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    if casts and x.is_floating_point():
        x = x.to(torch.get_autocast_dtype(x.device.type))
    slots = [*weights.tensors(), *(() if shared is None else shared.tensors())]
    inputs = [x, topk_weights, *(local(slot) for slot in slots if slot is not None)]
    wanted = [torch.is_grad_enabled() and one.requires_grad for one in inputs]
    present = [slot is not None for slot in slots]
    function, numbers = "", []
    if isinstance(activation := weights.activation, Activation):
        function, numbers = activation.function, [float(one) for one in activation[1:]]
    return _experts(address.number, topk_ids, inputs, wanted, present, function, numbers, casts)[0]


_untraced = torch.compiler.disable(run_experts)


def call_experts(
    module: nn.Module,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    weights: Weights,
    shared: Weights | None = None,
    share: Share | None = None,
) -> Tensor:
    """`run_experts`, for a module that has an `ADDRESS` and may be compiled.

    Tensor parallelism and LoRA adapters are a graph break.
    """
    if torch.compiler.is_dynamo_compiling():
        shares = share is not None or Sharded.on(module).same_tokens or isinstance(x, DTensor)
        if not shares and not weights.lora:
            return traced(getattr(module, ADDRESS), x, topk_ids, topk_weights, weights, shared)
    return _untraced(module, x, topk_ids, topk_weights, weights, shared, share)
