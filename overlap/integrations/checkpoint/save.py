"""Saving a checkpoint, at once or in the background."""

import json
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.optim import Optimizer

from overlap.errors import CheckpointError, InputError, require_types
from overlap.integrations.checkpoint import storage
from overlap.integrations.checkpoint.entries import Collected
from overlap.integrations.checkpoint.folder import Draft, Ticket
from overlap.integrations.checkpoint.optimizers import Optimizers, listed
from overlap.integrations.checkpoint.team import BackgroundSave, Team, gathered, reason
from overlap.integrations.checkpoint.weights import Weights
from overlap.integrations.wrapped import unwrap

#: A plain copy in host memory, which is whole when `async_save` returns.
_STAGING = StagingOptions(
    use_pinned_memory=False,
    use_shared_memory=False,
    use_async_staging=False,
    use_non_blocking_copy=False,
)


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Mapping[str, Any] | None = None,
    *,
    keep: int = 1,
    background: bool = False,
) -> Future[None] | None:
    """Save the model and the optimizer. Every rank calls it, on a shared file system.

    Args:
        directory: Its checkpoint stays whole until the new one is.
        model: With or without its wrappers.
        optimizer: One, or a list of them.
        extra: Rank 0's is stored. Anything that JSON can hold, such as the position in the data.
        keep: How many saves the folder keeps, with this one.
        background: Return once the state is copied to host memory, and write it in a thread.

    Returns:
        With `background`, a future whose `result()` waits for the commit, or raises.
    """
    require_types(model=(model, nn.Module))
    if not isinstance(keep, int) or isinstance(keep, bool) or keep < 1:
        raise InputError(f"keep must be a whole number of at least 1, not {keep!r}")
    folder, model, optimizers = Path(directory).absolute(), unwrap(model), listed(optimizer)
    purpose, drafts = f"save a checkpoint in {directory}", []
    with gathered("save_checkpoint", purpose, model) as team, ExitStack() as cleanup:
        if team.merge(bool(background), lambda everyones: len(set(everyones)) > 1):
            raise team.error("the ranks disagree on background")
        entries = _collect(team, model, optimizers)

        def begin() -> Ticket:
            drafts.append(Draft(folder, _as_json(extra), keep))
            cleanup.callback(drafts[0].close)
            return drafts[0].ticket

        ticket = team.first(begin)
        save = team.each(lambda: ticket.locate(folder))
        writer = storage.Writer(save, lambda sums: drafts[0].commit(sums), background=background)
        options: dict[str, Any] = {
            "storage_writer": writer,
            "planner": storage.SavePlanner(),
            "process_group": team.group,
            "no_dist": team.group is None,
        }
        storage.allow_single_process()
        if background:
            return _in_background(team, entries, options, cleanup)
        try:
            dcp.save(entries, **options)
        except dcp.CheckpointException as error:
            raise _explained(team, error) from error
    team.merge(None, len)  # so that no rank goes on before the old saves and the lock have gone
    return None


def _as_json(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    copy = json.loads(json.dumps(dict(extra or {})))
    if copy != dict(extra or {}):
        raise CheckpointError("extra must come back from JSON unchanged: use string keys and lists")
    return copy


def _collect(team: Team, model: nn.Module, optimizers: list[Optimizer]) -> dict[str, Any]:
    weights, collected = team.each(lambda: Weights(model)), Collected(team)

    def collect() -> None:
        weights.meet_other_stages()
        weights.collect(collected)
        Optimizers(model, optimizers).collect(collected)

    team.each(collect)
    return collected.settle()


def _explained(team: Team, error: BaseException) -> BaseException:
    if not isinstance(error, dcp.CheckpointException):
        return team.error(reason(error))
    own, _ = error.failures.get(team.rank, (None, None))
    if isinstance(own, KeyboardInterrupt | SystemExit):  # DCP catches these too
        return own
    rank = min(error.failures)
    return team.error(reason(error.failures[rank][0]), rank)


class _Staged(DefaultStager):
    """Stages on every rank or on none: one may run out of host memory."""

    def __init__(self, team: Team) -> None:
        super().__init__(_STAGING)
        self._team = team

    def stage(self, state_dict: dict[str, Any], **options: Any) -> Any:
        stage = super().stage
        try:
            return self._team.each(lambda: stage(state_dict, **options))
        finally:
            self.close()  # else it would keep the copy after the save


def _in_background(
    team: Team, entries: dict[str, Any], options: dict[str, Any], cleanup: ExitStack
) -> Future[None]:
    written = dcp.async_save(entries, async_stager=_Staged(team), **options)
    assert isinstance(written, Future)
    later, save = cleanup.pop_all(), BackgroundSave()

    def end(written: Future[Any]) -> None:
        try:
            later.close()
            written.result()
        except BaseException as error:  # which DCP's own is
            explained = _explained(team, error)
            explained.__cause__ = error
            save.set_exception(explained)
        else:
            save.set_result(None)

    written.add_done_callback(end)
    return save
