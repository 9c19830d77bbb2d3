"""Every private PyTorch name that overlap needs, each with the reason.

Those of the pipelining package are in `_torch_pipelining`, and those of the foreach kernels in
`_torch_foreach`. `Router` also overrides `Module._apply`.
"""

import functools
import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._api import _ToTorchTensor
from torch.utils import _python_dispatch, _pytree, checkpoint

from overlap.patching import changed

#: The name of an attribute, with the objects that have it.
Attributes = Sequence[tuple[str, Sequence[Any]]]


class _TouchCarveout(torch.autograd.Function):
    """Inside an autograd function a warning from C++ goes to Python, and not straight to stderr."""

    @staticmethod
    def forward(ctx: Any) -> None:
        torch._C._set_sm_carveout_experimental(1)


@functools.cache
def _silence_carveout_warning() -> None:
    """It says once that the switch is experimental, which is our concern and not the user's."""
    warnings.filterwarnings("ignore", message="Setting the SM carveout")
    _TouchCarveout.apply()


@contextmanager
def sm_carveout(sms: int) -> Iterator[None]:
    """Make PyTorch's persistent GEMMs leave `sms` SMs alone.

    They size their grid for the whole GPU, so inside a partition they run in two waves at half
    the speed. The switch is global to the process, hence the restore.
    """
    if not sms:
        yield
        return
    before = torch._C._get_sm_carveout_experimental()
    _silence_carveout_warning()
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(before)


@contextmanager
def backward_on_another_stream() -> Iterator[None]:
    """Autograd warns if DDP was built on another stream. The switch has no public getter."""
    before = torch._C._warn_on_accumulate_grad_stream_mismatch()  # type: ignore[attr-defined]
    torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
    try:
        yield
    finally:
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(before)


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Stop DDP from broadcasting and averaging these parameters. It has no public way."""
    hidden = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *names]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)


@functools.cache
def listen_to_reducers(listener: Callable[[object], None]) -> None:
    """Tell `listener` of each DDP reducer that is armed for the next backward pass.

    Every driver of DDP ends in this call. A reducer takes no attributes, so its class is changed.
    """
    prepare = dist.Reducer.prepare_for_backward

    def prepare_and_tell(reducer: Any, outputs: Any) -> None:
        prepare(reducer, outputs)
        listener(reducer)

    dist.Reducer.prepare_for_backward = prepare_and_tell  # type: ignore[assignment,method-assign]


def backward_fills_every_grad() -> bool:
    """Whether the running pass is a plain `backward()`: no `inputs`, and no `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def has_grad_hooks(parameter: torch.Tensor) -> bool:
    """Whether anybody has asked to see its gradient, before or after that is accumulated."""
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def varying_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, marked so that `torch.compile` takes any length for its first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def after_backward(callback: Callable[[], None]) -> None:
    """Run it when the current backward pass ends, as DDP and FSDP2 do theirs."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def set_timeout(options: Any, timeout: timedelta) -> None:
    """A new group warns unless its backend's options have the timeout that it was given."""
    options._timeout = timeout


def default_store() -> Any:
    """The store that the default process group was started with."""
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def collectives_issued(group: dist.ProcessGroup, device: torch.device) -> int:
    """How many the group has begun for this kind of device. It has no public counter."""
    return group._get_backend(device)._get_sequence_number_for_group()  # type: ignore[attr-defined]


_COLLECTIVES = (
    "allgather_", "allgather_into_tensor_coalesced_", "_allgather_base_", "allreduce_",
    "allreduce_coalesced_", "alltoall_", "alltoall_base_", "barrier", "broadcast_", "gather_",
    "reduce_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_", "_reduce_scatter_base_",
    "scatter_",
)  # fmt: skip


@contextmanager
def before_collectives(listener: Callable[[dist.ProcessGroup], None]) -> Iterator[None]:
    """Tell `listener` of each collective's group before it begins, on any thread. It may raise.

    DDP issues its own from C++, so only the dispatcher sees all. A dispatch mode would turn
    `torch.compile` off, so they get a kernel under a key that every call passes.
    """
    key = torch._C.DispatchKey.BackendSelect

    def kernel(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        boxed = next(one for one in args if isinstance(one, torch.ScriptObject))
        listener(dist.ProcessGroup.unbox(boxed))
        return operator.redispatch(keys.remove(key), *args, **kwargs)

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in _COLLECTIVES:
            operator = getattr(torch.ops.c10d, name).default
            library.impl(name, functools.partial(kernel, operator), key.name, with_keyset=True)
        yield


#: All that a distributed checkpoint's `.metadata` unpickles, besides dtypes and its own path.
METADATA_GLOBALS = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}


def stored_parts(metadata: Any) -> list[tuple[str, int, int]]:
    """The file, offset and length of each part of a distributed checkpoint, for checking them."""
    parts = metadata.storage_data.values()
    return [(part.relative_path, int(part.offset), int(part.length)) for part in parts]


def root_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that this one was sliced from. FSDP2 needs its other axes."""
    return mesh._get_root_mesh()


def joined_axes(mesh: DeviceMesh, axes: tuple[str, ...]) -> DeviceMesh:
    """Some axes as one, or for none an axis of one rank. Every rank calls it.

    FSDP2 combines only meshes that stem from one, and there is no public way to derive these.
    """
    if axes:
        return mesh[axes]._flatten("+".join(axes)) if len(axes) > 1 else mesh[axes]
    first = (mesh.mesh_dim_names or ())[0]
    return mesh[first]._unflatten(0, (mesh.size(0), 1), (first, "alone"))["alone"]


def stacked_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    """A mesh with the axes of all these."""
    return DeviceMesh._concatenate(list(meshes))


def local_region(tensor: Any) -> list[list[int]]:
    """The offsets and sizes of this rank's part of a tensor. Only checkpoints can ask a DTensor."""
    if not hasattr(tensor, "__create_chunk_list__"):
        return [[0] * tensor.dim(), list(tensor.shape)]
    (chunk,) = tensor.__create_chunk_list__()
    return [list(chunk.offsets), list(chunk.sizes)]


def is_extra_state(name: str) -> bool:
    """Whether a state dict has this entry from `get_extra_state`, which only its name shows."""
    return name.endswith(nn.modules.module._EXTRA_STATE_KEY_SUFFIX)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Through tuples, lists, dicts and transformers' outputs. The public pytree needs optree."""
    return _pytree.tree_map_only(torch.Tensor, function, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """Those that `map_tensors` would reach."""
    return [leaf for leaf in _pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def writes_to(tensor: torch.Tensor) -> int:
    """How often it was changed in place, which autograd counts and has no public name for."""
    return 0 if tensor.is_inference() else tensor._version


def write_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `writes_to` goes on to be that of this one."""
    alias = tensor.detach()
    alias.data = tensor.new_empty(0)
    return alias


def in_backward_pass() -> bool:
    """Whether autograd is running, as it is while activation checkpointing recomputes."""
    return torch._C._current_graph_task_id() != -1


def raw_stream(device: int) -> int:
    """The current stream's handle. `torch.cuda.current_stream` takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def inside_another_step() -> bool:
    """In an optimizer's step hook: whether another optimizer's `step` has called this one's.

    Counting hook calls would go wrong after an exception, so this counts the wrapper's frames.
    """
    wrapper = torch.optim.Optimizer.profile_hook_step(print).__code__
    return (
        sum(frame.f_code is wrapper for frame, _ in traceback.walk_stack(inspect.currentframe()))
        > 1
    )


def profiling() -> bool:
    """Whether `torch.profiler` or `emit_nvtx` is on. Naming a range costs time even when not."""
    return torch.autograd.profiler._is_profiler_enabled


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """A parameter's name without what those wrappers, and activation checkpointing's, add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def replace_parameter(module: nn.Module, name: str, value: torch.Tensor) -> None:
    """While PEFT builds on the meta device it replaces the public way, and breaks on a DTensor."""
    module._parameters[name] = nn.Parameter(value, getattr(module, name).requires_grad)


def ensure_grad_hook(parameter: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Make sure that `hook` runs after the parameter's gradient is accumulated.

    `Module.to` swaps a DTensor's insides, which leaves its hooks listed but never called.
    """
    if hook not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(hook)
    parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def python_modes() -> AbstractContextManager[None]:
    """A context that gives another thread this one's function and dispatch modes.

    Those are `torch.device(...)`, `FlopCounterMode` and the like. Entering one anew would reset it.
    """
    stacks: list[tuple[Any, list[Any]]] = [
        (torch.overrides, torch.overrides._get_current_function_mode_stack()),
        (_python_dispatch, _python_dispatch._get_current_dispatch_mode_stack()),
    ]

    @contextmanager
    def pushed() -> Iterator[None]:
        with ExitStack() as undo:
            for owner, modes in stacks:
                for mode in modes:
                    owner._push_mode(mode)
                    undo.callback(owner._pop_mode)
            yield

    return pushed()


def mode_flags() -> Attributes:
    """Whether a dispatch mode is on. These are global, though the modes are each thread's own."""
    flags = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
    return [(name, [_python_dispatch]) for name in flags]


def unseen_by_selective_checkpointing() -> AbstractContextManager[Any]:
    """It expects a recomputation to repeat each operation, but ours depend on the schedule."""
    top = _python_dispatch._get_current_dispatch_mode()
    caches = (checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode)
    return _python_dispatch._pop_mode_temporarily() if isinstance(top, caches) else nullcontext()


@contextmanager
def autograd_inside_an_op() -> Iterator[None]:
    """A custom op runs below autograd, where `enable_grad` alone records no built-in operation."""
    with ExitStack() as undo:
        for name in ("AutogradFunctionality", "ADInplaceOrView"):
            key = getattr(torch._C.DispatchKey, name)
            undo.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        undo.enter_context(torch.enable_grad())
        yield


def saved_tensors_are_offloaded() -> bool:
    """Whether `save_on_cpu` is in effect. Hooks can be set in public, but not read."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "save_on_cpu" in getattr(hooks[0], "__qualname__", "")


def reduce_next_backward(ddp: nn.parallel.DistributedDataParallel, loss: torch.Tensor) -> None:
    """What DDP does at the end of a forward pass outside `no_sync`, and PyTorch's pipelines too."""
    ddp.require_forward_param_sync = True
    ddp.reducer.prepare_for_backward([loss] if ddp.find_unused_parameters else [])


def without_buffer_broadcasts(model: nn.Module) -> AbstractContextManager[None]:
    """Do the broadcast that DDP's next forward pass would do, and leave it out of those here."""
    wrappers: list[Any] = [m for m in model.modules() if "modules_buffers" in vars(m)]
    for wrapper in wrappers:
        if wrapper.will_sync_module_buffers():
            wrapper._sync_buffers()
    return changed([(wrapper, "require_forward_param_sync", False) for wrapper in wrappers])


def forget_backward(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Make DDP forget a reduction that has not ended, and the order in which gradients came."""
    if isinstance(ddp.reducer, dist.Reducer):
        ddp.reducer._reset_state()


def has_first_buckets(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether DDP has yet to sort its buckets by that order. A static graph's are left to it."""
    return not (getattr(ddp, "_has_rebuilt_buckets", True) or ddp.static_graph)


class Fsdp:
    """FSDP2's state in a model. Its settings have setters but no getters, so cannot be restored."""

    def __init__(self, model: nn.Module) -> None:
        wrapped: list[Any] = [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)]
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in wrapped))
        for state in self._states:  # outermost first; it joins those inside to one context
            state._lazy_init()
        self._contexts = list(dict.fromkeys(state._state_ctx for state in self._states))
        self._groups = [
            group
            for state in self._states
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            if group is not None
        ]

    def progress(self) -> Attributes:
        """What tells a forward pass from a backward, of which it expects one at a time."""
        passes = [*self._states, *self._groups]
        return [("_training_state", passes), ("iter_forward_root", self._contexts)]

    def reshards_after_forward(self) -> bool:
        """Whether any unit does."""
        return any(group._reshard_after_forward for group in self._groups)

    def abandon_pass(self) -> None:
        """Undo a pass that has raised, after which FSDP2 would lose gradients in silence.

        The public `reset_iter_state` is missing from torch 2.11, and drops accumulated gradients.
        """
        for owner in (*self._states, *self._groups):
            owner._training_state = type(owner._training_state).IDLE
        for context in self._contexts:
            context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        for group in self._groups:
            group.wait_for_unshard()  # a prefetch
            group.reshard()

    def accumulating(self, reduce: bool) -> AbstractContextManager[None]:
        """For every backward but the last."""
        unreduced = [(group, "reduce_grads", False) for group in self._groups if not reduce]
        return changed([*((one, "is_last_backward", False) for one in self._contexts), *unreduced])

    def forgetting_forwards(self) -> AbstractContextManager[None]:
        """It notes each forward pass, and a backward prefetches from what was noted before its own.

        So ranks that have made different numbers of passes would gather different weights.
        """
        notes = [(group, "_post_forward_indices") for group in self._groups]
        notes += {(group.comm_ctx, "post_forward_order"): None for group in self._groups}
        return changed([(owner, name, list(getattr(owner, name))) for owner, name in notes])

    def keeping_weights(self) -> AbstractContextManager[None]:
        """Stops all resharding."""
        return changed([(group, "reshard", lambda: None) for group in self._groups])


class _ToLocal(torch.autograd.Function):
    """`DTensor.to_local`, for releases whose own turns a missing gradient into zeros."""

    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return _ToTorchTensor.forward(ctx, tensor, None)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> Any:
        return None if grad is None else _ToTorchTensor.backward(ctx, grad)[0]


_MAKES_ZEROS = torch.__version__ < "2.13"


def weight_to_local(weight: DTensor) -> torch.Tensor:
    """This rank's part of a weight whose gradient may be added in place, and so not be returned."""
    return _ToLocal.apply(weight) if _MAKES_ZEROS and torch.is_grad_enabled() else weight.to_local()
