"""One save's files: DCP's own writer and reader, with checksums and without open pickles."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from overlap import files
from overlap._torch_private import stored_parts
from overlap.errors import CheckpointError
from overlap.integrations.checkpoint import checksums, pickles
from overlap.integrations.checkpoint.checksums import FileSum
from overlap.integrations.checkpoint.manifest import DATA_FILE
from overlap.integrations.checkpoint.pickles import Pickled

METADATA = ".metadata"


def allow_single_process() -> None:
    """DCP warns when it runs without a process group. `catch_warnings` is unsafe in a thread."""
    warnings.filterwarnings("ignore", message="torch.distributed is .* in a single process")


class _SummingFileSystem(FileSystem):
    def __init__(self) -> None:
        self.sums: dict[str, FileSum] = {}

    @contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        path = Path(path)
        with files.naming(path), path.open("xb") as file:
            stream = checksums.SummingFile(file)
            try:
                yield stream
            finally:
                if stream.failure:
                    raise stream.failure
            file.flush()
            os.fsync(file.fileno())
        self.sums[path.name.removesuffix(".tmp")] = stream.sum()


class Writer(dcp.FileSystemWriter):
    """Once every rank has written, calls `commit` on rank 0 with the checksums of all files."""

    def __init__(
        self, save: Path, commit: Callable[[dict[str, FileSum]], None], *, background: bool
    ) -> None:
        # Copying ahead would use GPU 0 in a new thread, and by then nothing is on a GPU.
        options: dict[str, Any] = {"per_thread_copy_ahead": 0} if background else {}
        super().__init__(save, sync_files=False, **options)
        self.fs = self._summing = _SummingFileSystem()
        self._commit = commit

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        """The checksums travel to rank 0 as one more result."""
        results = super().write_data(plan, planner).wait()
        done: Any = torch.futures.Future()
        done.set_result([*results, WriteResult(MetadataIndex(""), 0, self._summing.sums)])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, [of_rank[:-1] for of_rank in results])
        sums = dict(self._summing.sums)
        for of_rank in results:
            sums |= of_rank[-1].storage_data
        self._commit(sums)


class SavePlanner(dcp.DefaultSavePlanner):
    """For entries that are flat, and are tensors or `Pickled`."""

    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        return io.BytesIO(object.content) if isinstance(object, Pickled) else object


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self) -> None:
        super().__init__(flatten_state_dict=False)
        self.pickled: dict[str, Pickled] = {}

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        self.pickled[read_item.dest_index.fqn] = Pickled(value.getvalue())


class _Reader(dcp.FileSystemReader):
    def __init__(self, save: Path, metadata: dcp.Metadata) -> None:
        super().__init__(save)
        self._metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata


class Stored:
    """A save, as one rank reads it."""

    def __init__(self, save: Path) -> None:
        self._save, self._metadata = save, pickles.read_metadata(save / METADATA)
        try:
            self._parts = stored_parts(self._metadata)
            #: Each entry's size and dtype, or None if it is no tensor.
            self.entries = {key: self._describe(key) for key in self._metadata.state_dict_metadata}
            if not all(DATA_FILE.fullmatch(name) for name, _, _ in self._parts):
                raise ValueError("it names a file that is no shard")
        except (AttributeError, TypeError, ValueError) as error:
            raise CheckpointError(f"{save / METADATA} is damaged: {error}") from error

    def _describe(self, key: str) -> tuple[torch.Size, torch.dtype] | None:
        """DCP would leave unwritten whatever part of a tensor no chunk covers."""
        entry, places = self._metadata.state_dict_metadata[key], self._metadata.storage_data
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return None
        if sum(math.prod(chunk.sizes) for chunk in entry.chunks) < math.prod(entry.size) or any(
            MetadataIndex(key, chunk.offsets) not in places for chunk in entry.chunks
        ):
            raise ValueError(f"a part of {key} is missing")
        return entry.size, entry.properties.dtype

    def verify_version_1(self, rank: int, ranks: int) -> None:
        """Check this rank's share of a save whose manifest has no checksums."""
        for name, start, length in self._parts[rank::ranks]:
            path = self._save / name
            if not path.is_file() or path.stat().st_size < start + length:
                raise CheckpointError(f"the shard {path} is missing or cut short")
        checksums.verify_archives(self._save, self._parts[rank::ranks])

    def read(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors in place. Where the target is None, the result has a `Pickled`."""
        planner, reader = _LoadPlanner(), _Reader(self._save, self._metadata)
        allow_single_process()
        try:
            dcp.load(targets, storage_reader=reader, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise error.failures[0][0] from None
        return targets | planner.pickled
