"""Loading a checkpoint. All that can be checked is checked before the first weight is written."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from overlap.errors import CheckpointError, require_types
from overlap.integrations.checkpoint import checksums, folder
from overlap.integrations.checkpoint.entries import Saved
from overlap.integrations.checkpoint.manifest import Manifest
from overlap.integrations.checkpoint.optimizers import Optimizers, listed
from overlap.integrations.checkpoint.storage import METADATA, Stored
from overlap.integrations.checkpoint.team import Team, gathered
from overlap.integrations.checkpoint.weights import Weights
from overlap.integrations.wrapped import unwrap


def has_checkpoint(directory: str | os.PathLike[str]) -> bool:
    """Whether there is a checkpoint to resume from. It needs no other rank.

    If the folder holds weights but has lost its `checkpoint.json`, this raises `CheckpointError`,
    so that a program does not start afresh by mistake.
    """
    try:
        return folder.holds_checkpoint(Path(directory))
    except OSError as error:
        raise CheckpointError(f"cannot look for a checkpoint in {directory}: {error}") from error


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> dict[str, Any]:
    """Load a checkpoint in place, whatever ranks and wrapper saved it, and return its `extra`.

    Every rank calls it. `directory` is the one that was given to `save_checkpoint`, or one of the
    `save-N` folders in it. `optimizer` is one, or a list of them.
    """
    require_types(model=(model, nn.Module))
    model, given = unwrap(model), listed(optimizer)
    with gathered("load_checkpoint", f"load the checkpoint in {directory}", model) as team:
        save, manifest = team.each(lambda: folder.find(Path(directory)))
        if other := team.merge(checksums.digest(manifest.text().encode()), _first_different):
            raise team.error("that folder holds another checkpoint than on rank 0", other)
        stored = team.each(lambda: _open(team, save, manifest))
        weights = team.each(lambda: Weights(model))

        def prepare() -> tuple[Saved, dict[str, Any], Optimizers, list[dict[str, Any]]]:
            weights.meet_other_stages()
            saved, optimizers = Saved(stored, team, weights.device), Optimizers(model, given)
            unfit = optimizers.misfits(saved)
            if problems := [*unfit[:1], *weights.misfits(saved), *unfit[1:]]:
                raise CheckpointError("; ".join(problems[:3]))
            if team.rank == 0:
                optimizers.warn_of_unused(saved, weights.is_elsewhere)
            return saved, weights.read_the_rest(saved), optimizers, optimizers.read(saved)

        with _verifying(team, save, manifest, stored):
            saved, rest, optimizers, state_dicts = team.each(prepare)
        team.each(lambda: weights.load(saved, rest))
        team.each(lambda: optimizers.load(state_dicts))
    return manifest.extra


def _first_different(values: list[str]) -> int:
    return next((rank for rank, value in enumerate(values) if value != values[0]), 0)


@contextmanager
def _advising(save: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"{error}{folder.advice(save.parent, save.name)}") from error


def _open(team: Team, save: Path, manifest: Manifest) -> Stored:
    """Check this rank's share of the files' sizes, and the index before it is read."""
    with _advising(save):
        checksums.require_sizes(save, dict(list(manifest.files.items())[team.rank :: team.size]))
        if METADATA in manifest.files:
            checksums.verify(save, {METADATA: manifest.files[METADATA]}, rank=0, ranks=1)
        return Stored(save)


@contextmanager
def _verifying(team: Team, save: Path, manifest: Manifest, stored: Stored) -> Iterator[None]:
    """The ranks check the shards while the context runs, so it must change nothing."""

    def check() -> None:
        with _advising(save):
            if manifest.version == 1:
                stored.verify_version_1(team.rank, team.size)
            else:
                checksums.verify(save, manifest.files, team.rank, team.size)

    with ThreadPoolExecutor(1) as thread:
        checked = thread.submit(check)
        try:
            yield
        except CheckpointError:
            team.each(checked.result)  # damage is the better explanation
            raise
        team.each(checked.result)
