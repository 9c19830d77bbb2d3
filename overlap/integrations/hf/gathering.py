"""Bringing a model's weights to rank 0, a block at a time.

Rank 0 broadcasts which box of which weight it wants. Each rank that holds some of that box sends
it, and the others wait for the next request. So rank 0 alone decides the order, and when to stop.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.team import Team, reason
from overlap.integrations.hf.boxes import Box, common, held, shape_of, volume, within
from overlap.integrations.hf.deferred import Deferred
from overlap.integrations.hf.weight_files import as_bytes
from overlap.runtime.sharding import local, require_one_dtype

#: A weight's name, a box of it, and the ranks that hold its parts.
_Request = tuple[str, Box, list[int]]


def on_first_rank(
    team: Team, state: Mapping[str, Any], action: Callable[[dict[str, Any]], None]
) -> None:
    """Run `action` on rank 0, with a state dict of whole, deferred tensors. Every rank calls it."""
    spread = {name: value for name, value in state.items() if isinstance(value, DTensor)}
    # Ranks outside rank 0's mesh hold copies, or another stage of a pipeline.
    mine = {name: held(t) for name, t in spread.items() if 0 in t.device_mesh.mesh}
    everyones: list[dict[str, Box]] = []
    team.merge(mine, everyones.extend)

    def defer(name: str, value: Any) -> Any:
        if name not in spread:
            return Deferred.viewing(value) if isinstance(value, Tensor) else value
        holders = {boxes[name]: rank for rank, boxes in enumerate(everyones) if name in boxes}
        if sum(map(volume, holders)) != value.numel():
            raise CheckpointError(f"the ranks do not hold all of {name}: their models differ")
        return Deferred.reading(
            value.shape, value.dtype, partial(_fetch, team, name, value, holders)
        )

    def lead() -> None:
        try:
            deferred: dict[int, Any] = {}
            for name, value in state.items():
                if id(value) not in deferred:  # tied weights must stay one tensor
                    deferred[id(value)] = defer(name, value)
            action({name: deferred[id(value)] for name, value in state.items()})
        finally:
            _broadcast(team, None)

    team.each(partial(_serve, team, spread) if team.rank else lead)


def _broadcast(team: Team, request: _Request | None) -> _Request | None:
    message = [request]
    if team.group is not None:
        dist.broadcast_object_list(message, src=0, group=team.group)
    return message[0]


def _own_part(tensor: DTensor, box: Box) -> Tensor:
    mine = held(tensor)
    require_one_dtype(tensor, local(tensor))
    return local(tensor.detach())[within(common(box, mine), mine)].cpu().contiguous()


def _serve(team: Team, spread: Mapping[str, DTensor]) -> None:
    while request := _broadcast(team, None):
        name, box, ranks = request
        if team.rank not in ranks:
            continue
        try:
            part = _own_part(spread[name], box)
        except Exception as error:  # whatever it is, rank 0 is waiting
            dist.send_object_list([reason(error)], dst=0, group=team.group)
        else:
            dist.send_object_list([None], dst=0, group=team.group)
            dist.send(as_bytes(part), dst=0, group=team.group)


def _fetch(team: Team, name: str, tensor: DTensor, holders: dict[Box, int], box: Box) -> Tensor:
    parts = {rank: part for theirs, rank in holders.items() if volume(part := common(box, theirs))}
    if list(parts) == [0]:
        return _own_part(tensor, box)
    out = torch.empty(shape_of(box), dtype=tensor.dtype, device="cpu")
    received = {
        rank: out.new_empty(shape_of(part)) if len(parts) > 1 else out
        for rank, part in parts.items()
        if rank
    }
    _broadcast(team, (name, box, list(received)))
    failures: list[str] = []
    for rank, buffer in received.items():  # from all of them, so that none is left sending
        failure = [None]
        dist.recv_object_list(failure, src=rank, group=team.group)
        if failure[0] is None:
            dist.recv(as_bytes(buffer), src=rank, group=team.group)
        else:
            failures.append(f"rank {rank} could not send {name}: {failure[0]}")
    if failures:
        raise CheckpointError(failures[0])
    for rank, part in parts.items() if len(parts) > 1 else ():
        out[within(part, box)] = received[rank] if rank else _own_part(tensor, box)
    return out
