"""Which ranks hold copies of which of a model's parameters."""

from collections.abc import Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from overlap._torch_private import root_mesh
from overlap.distributed import world
from overlap.errors import ConfigError
from overlap.runtime import Runtime
from overlap.runtime.sharding import Sharded, expert_modules
from overlap.runtime.tensor_parallel import SameTokens


def _dense_owners(module: nn.Module) -> Iterator[nn.Module]:
    """But for those that FSDP2 has taken."""
    if not Sharded.of(module) and not isinstance(module, FSDPModule):
        yield module
        for child in module.children():
            yield from _dense_owners(child)


def _dtensors(module: nn.Module) -> list[DTensor]:
    return [p for p in module.parameters(recurse=False) if isinstance(p, DTensor)]


class Layout:
    """Tensor parallelism shows in the model: its dense parameters are DTensors."""

    def __init__(self, model: nn.Module, runtime: Runtime) -> None:
        self._model, self._runtime = model, runtime
        self._owners = [owner for owner in _dense_owners(model) if _dtensors(owner)]
        meshes = list(dict.fromkeys(p.device_mesh for p in self.parallel_parameters()))
        if len(meshes) > 1 or any(mesh.ndim > 1 for mesh in meshes):
            raise ConfigError(
                "for tensor parallelism the dense DTensors must share a mesh of one axis; they "
                f"are on {' and '.join(map(str, meshes))}"
            )
        self._tensor_parallel = meshes[0] if meshes else None

    def parallel_parameters(self) -> list[DTensor]:
        """The tensor-parallel ones, as they are now."""
        return list(dict.fromkeys(p for owner in self._owners for p in _dtensors(owner)))

    def dense(self, replicate_over: str | None = None) -> DeviceMesh:
        """The ranks that have the same dense parameters, or the same parts of them."""
        runtime, parallel = self._runtime, self._tensor_parallel
        if parallel is None:
            if replicate_over is None:
                return world.stage_mesh(runtime.device, runtime.mesh)
            return self._of(runtime.mesh, (), replicate_over)
        (axis,), root = parallel.mesh_dim_names or ("",), root_mesh(parallel)
        # PyTorch's caches can hand a DTensor an equal mesh that was sliced from another root.
        ours = runtime.mesh
        if ours is not None and axis in (ours.mesh_dim_names or ()) and ours[axis] == parallel:
            root = ours
        members = runtime.engine.stage.members
        if axis not in (root.mesh_dim_names or ()) or members not in world.stages(root):
            raise ConfigError(
                f"the dense DTensors are on {parallel}, which must be a named axis of a mesh of "
                'all ranks, as in init_device_mesh(..., mesh_dim_names=("dp", "tp"))["tp"]. A '
                "pipeline's axis there must be named pp"
            )
        return self._of(root, (axis,), replicate_over)

    def experts(self, replicate_over: str | None = None) -> DeviceMesh:
        """The ranks that have the same experts."""
        runtime = self._runtime
        if runtime.mesh is None:
            return self.dense(replicate_over)
        return self._of(runtime.mesh, ("ep",), replicate_over)

    @staticmethod
    def _of(mesh: DeviceMesh | None, taken: tuple[str, ...], outer: str | None) -> DeviceMesh:
        axes = () if mesh is None else world.other_axes(mesh, *taken)
        if mesh is None or outer not in (None, *axes):
            raise ConfigError(
                f"replicate_over is {outer!r}, but must name an axis of data parallelism in "
                f"{mesh or 'a mesh, and one rank has none'}"
            )
        inner = tuple(axis for axis in axes if axis != outer)
        return world.regrouped(mesh, *([] if outer is None else [(outer,)]), inner)

    def adopt(self, *meshes: DeviceMesh) -> None:
        """A wrapper will reduce over these, so tensor-parallel ranks can divide their tokens."""
        parallel = self._tensor_parallel
        for mesh in filter(None, (*meshes, parallel)):
            self._runtime.engine.note_groups(mesh)
        for module in expert_modules(self._model) if parallel and parallel.size() > 1 else ():
            assert parallel is not None
            Sharded.on(module).same_tokens = SameTokens(parallel)
