"""What a save may remove or replace, and what it leaves when it fails."""

import errno
import fcntl
import itertools
import os
import shutil
import threading
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import overlap
from overlap.errors import CheckpointError, InputError
from tests.disk import contents, room_for
from tests.integrations.checkpoint.common import filled, load, refused, save
from tests.ranks import shared_runtime


def names(folder):
    return sorted(os.listdir(folder))


def test_a_save_removes_only_what_it_supersedes(tmp_path):
    save(tmp_path / "save-1000", 1000)
    (tmp_path / "save-2024").mkdir()
    (tmp_path / "save-2024/notes.txt").write_text("mine")
    (tmp_path / "save-2").write_text("mine too")
    theirs = contents(tmp_path)
    save(tmp_path, 1)
    assert theirs.items() <= contents(tmp_path).items()

    shutil.copytree(tmp_path / "save-1", tmp_path / "save-77")
    (tmp_path / "save-1/notes.txt").write_text("inside")
    save(tmp_path, 2), save(tmp_path, 3)
    assert theirs.items() <= contents(tmp_path).items()
    assert names(tmp_path / "save-1") == ["notes.txt"]
    assert [load(tmp_path / name) for name in (".", "save-77", "save-1000")] == [3, 1, 1000]


def test_a_save_that_was_moved_away_and_linked_stays(tmp_path):
    save(tmp_path / "d", 1)
    (tmp_path / "d/save-1").rename(tmp_path / "archive")
    (tmp_path / "d/save-1").symlink_to(tmp_path / "archive")
    before = contents(tmp_path / "archive")
    save(tmp_path / "d", 2)
    assert contents(tmp_path / "archive") == before


@pytest.mark.parametrize("text", ['{"epoch": 3}', '{"version": 3}', "{"])
def test_a_manifest_that_is_not_ours_is_not_replaced(tmp_path, text):
    (tmp_path / "checkpoint.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"checkpoint\.json"):
        save(tmp_path, 1)
    assert contents(tmp_path) == {"checkpoint.json": text.encode()}


def test_weights_that_have_lost_their_manifest_are_kept(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoint.json").unlink()
    before = contents(tmp_path)
    save(tmp_path, 2)
    assert before.items() <= contents(tmp_path).items()


def test_has_checkpoint(tmp_path):
    assert not overlap.has_checkpoint(tmp_path) and not overlap.has_checkpoint(tmp_path / "absent")
    save(tmp_path, 1)
    assert overlap.has_checkpoint(tmp_path) and overlap.has_checkpoint(tmp_path / "save-1")
    (tmp_path / "checkpoint.json").unlink()
    with pytest.raises(CheckpointError, match=r"holds weights.* copy .*save-1/manifest\.json to"):
        overlap.has_checkpoint(tmp_path)


def test_keep(tmp_path):
    for value in range(1, 6):
        save(tmp_path, value, keep=3)
    assert names(tmp_path) == ["checkpoint.json", "save-3", "save-4", "save-5"]
    assert [load(tmp_path / name) for name in (".", "save-4", "save-3")] == [5, 4, 3]

    (tmp_path / "save-5/.metadata").unlink()
    refused(tmp_path, r"missing\. To go back to save-4, copy .*save-4/manifest\.json")
    shutil.copy(tmp_path / "save-4/manifest.json", tmp_path / "checkpoint.json")
    assert load(tmp_path) == 4
    save(tmp_path, 6, keep=2)
    assert names(tmp_path) == ["checkpoint.json", "save-4", "save-5", "save-6"]
    for keep in (0, 1.5, True, None):
        with pytest.raises(InputError, match="keep must be"):
            save(tmp_path, 7, keep=keep)


def save_apart(folder):
    with pytest.raises(CheckpointError, match=r"on rank 1, .* not the folder that rank 0 writes"):
        save(folder / f"node{dist.get_rank()}", 2)


def test_ranks_that_see_different_folders(pools, tmp_path):
    save(tmp_path / "node0", 1)
    save(tmp_path / "node1", 8), save(tmp_path / "node1", 9)
    before = contents(tmp_path)
    pools(2, "cpu").run(save_apart, tmp_path)
    assert contents(tmp_path) == before


def load_apart(folder):
    refused(folder / f"node{dist.get_rank()}", "on rank 1, that folder holds another checkpoint")


def test_ranks_that_see_different_checkpoints(pools, tmp_path):
    save(tmp_path / "node0", 1), save(tmp_path / "node1", 2)
    pools(2, "cpu").run(load_apart, tmp_path)


@contextmanager
def before_finishing(action):
    """When the shards are written, and their index is not."""
    finish = dcp.FileSystemWriter.finish

    def instead(self, *arguments, **options):
        action(self.path)
        finish(self, *arguments, **options)

    with mock.patch.object(dcp.FileSystemWriter, "finish", instead):
        yield


def test_a_shard_that_cannot_be_seen_is_not_committed(tmp_path):
    save(tmp_path, 1)
    before = contents(tmp_path)
    lose = before_finishing(lambda path: os.truncate(path / "__0_0.distcp", 100))
    with lose, pytest.raises(CheckpointError, match="has 100 bytes"):
        save(tmp_path, 2)
    assert contents(tmp_path) == before


def second_job(folder):
    with pytest.raises(CheckpointError, match="another job is saving there"):
        save(folder, 9)


def test_a_second_writer_is_refused(pools, tmp_path):
    with before_finishing(lambda _: pools(2, "cpu").run(second_job, tmp_path)):
        save(tmp_path, 1)
    assert load(tmp_path) == 1
    pools(2, "cpu").run(save, tmp_path, 2)
    assert load(tmp_path) == 2


def test_a_file_system_without_locks_gets_a_warning(tmp_path):
    no_locks = mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "no"))
    with no_locks, pytest.warns(UserWarning, match="has no locks"):
        save(tmp_path, 1)
    assert load(tmp_path) == 1


def save_without_room(folder, rank, size):
    layer = filled(2)
    full = room_for(size) if dist.get_rank() == rank else nullcontext()
    with pytest.raises(CheckpointError, match=r"File too large: '.*save-2"), full:
        overlap.save_checkpoint(folder, layer)


@pytest.mark.parametrize(("rank", "size"), [(0, 0), (0, 10_000), (1, 10_000)])
def test_a_failed_save_cleans_up_after_itself(pools, tmp_path, rank, size):
    save(tmp_path, 1)
    before = contents(tmp_path)
    pools(2, "cpu").run(save_without_room, tmp_path, rank, size)
    assert contents(tmp_path) == before


def killed_at(folder, layer, number):
    """Saves in a child that ends before its `number`-th call on a file. Says whether it did."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def fatal(call):
            return lambda *a, **k: os._exit(9) if next(calls) == number else call(*a, **k)

        try:
            for name in ("fsync", "mkdir", "open", "rename", "replace", "rmdir", "unlink", "utime"):
                setattr(os, name, fatal(getattr(os, name)))
            overlap.save_checkpoint(folder, layer, extra={"value": 3})
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 9)
    return status == 9


def test_a_kill_before_any_call_on_a_file(tmp_path):
    save(tmp_path / "start", 1), save(tmp_path / "start", 2, keep=2)
    layer, found = filled(3), []
    for number in itertools.count():
        folder = shutil.copytree(tmp_path / "start", tmp_path / str(number))
        if not killed_at(folder, layer, number):
            break
        found.append(load(folder))
        save(folder, 4)
        assert len([path for path in folder.iterdir() if contents(path)]) == 1
    assert found == sorted(found) and set(found) == {2, 3}


def train_during_a_save(folder):
    layer, go = filled(1), threading.Event()
    write = dcp.FileSystemWriter.write_data
    with mock.patch.object(
        dcp.FileSystemWriter, "write_data", lambda *a: go.wait(60) and write(*a)
    ):
        saving = overlap.save_checkpoint(folder, layer, extra={"value": 1}, background=True)
        layer.load_state_dict(filled(2).state_dict())
        assert not saving.done() and not overlap.has_checkpoint(folder)
        dist.barrier()
        go.set()
        assert load(folder) == 1  # which waits for it
    assert saving.done() and saving.result() is None


def test_a_background_save_holds_the_weights_of_its_call(pools, tmp_path):
    pools(2, "cpu").run(train_during_a_save, tmp_path)
    assert names(tmp_path) == ["checkpoint.json", "save-1"]


def fail_in_the_background(folder):
    save(folder, 1)
    runtime, layer = shared_runtime(device="cpu"), filled(2)
    with room_for(10_000) if runtime.rank == 1 else nullcontext():
        with pytest.raises(CheckpointError, match=r"on rank 1, .*File too large"):
            overlap.save_checkpoint(folder, layer, background=True).result()
        overlap.save_checkpoint(folder, layer, background=True)
        with pytest.raises(CheckpointError, match="the background save before it failed"):
            overlap.save_checkpoint(folder, layer)
    assert load(folder) == 1
    with pytest.raises(CheckpointError, match="the ranks disagree on background"):
        save(folder, 3, background=runtime.rank == 1)


def test_a_background_save_that_fails_is_heard_of(pools, tmp_path):
    pools(2, "cpu").run(fail_in_the_background, tmp_path)
    assert names(tmp_path) == ["checkpoint.json", "save-1"]
