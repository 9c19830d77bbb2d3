"""`checkpoint.json`: which save is the checkpoint, and what it must contain."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from overlap.errors import CheckpointError
from overlap.integrations.checkpoint.checksums import FileSum, digest

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"
#: Each save holds a copy of the manifest that committed it.
COPY = "manifest.json"
SAVE_NAME = re.compile(r"save-([0-9]+)")
#: The files that DCP writes.
DATA_FILE = re.compile(r"__[0-9]+_[0-9]+\.distcp|\.metadata")

_SaveName = Annotated[str, Field(pattern=f"^{SAVE_NAME.pattern}$")]
_FileName = Annotated[str, Field(pattern=f"^({DATA_FILE.pattern})$")]


def _checksum(fields: dict[str, Any]) -> str:
    return digest(json.dumps(fields, sort_keys=True).encode())


class Manifest(BaseModel):
    """Version 1 has only the first three fields."""

    version: int
    #: The folder of the newest save.
    data: _SaveName
    extra: dict[str, Any]
    #: The earlier saves that are kept, newest first.
    older: list[_SaveName] = []
    files: dict[_FileName, FileSum] = {}

    @property
    def saves(self) -> list[str]:
        """All that are kept, newest first."""
        return [self.data, *self.older]

    def text(self) -> str:
        """The file's content, with a checksum of its own."""
        fields = self.model_dump()
        return json.dumps({**fields, "checksum": _checksum(fields)}) + "\n"

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises a `CheckpointError` that names the file."""
        try:
            fields = json.loads(path.read_bytes())
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} is damaged: it is not JSON") from error
        version = fields.get("version") if isinstance(fields, dict) else None
        if type(version) is not int:
            raise CheckpointError(f"{path} is damaged, or is not overlap's: it has no version")
        if not 1 <= version <= FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {version}, and this release reads 1 to {FORMAT_VERSION}"
            )
        checksum = fields.pop("checksum", None)
        try:
            manifest = cls.model_validate(fields)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise CheckpointError(
                f"{path} is damaged, or is not overlap's: its {field} does not fit format version "
                f"{version}"
            ) from error
        if (version > 1 or checksum is not None) and checksum != _checksum(fields):
            raise CheckpointError(f"{path} is damaged: it fails its checksum")
        return manifest
