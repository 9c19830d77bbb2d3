"""Replacing a transformers model in its folder, which transformers itself does file by file."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from overlap import files

_DRAFT = ".overlap-draft"
#: One file of weights, one of several shards, or their index. `variant=` adds the words.
_WEIGHTS = re.compile(
    r"(?P<stem>\w*model)(?:(?P<variant>\.\w+)?(?:-\d{5}-of-\d{5})?\.safetensors"
    r"|\.safetensors\.index(?P<indexed>\.\w+)?\.json)"
)


def _family(name: str) -> str | None:
    """The same for all files that belong to one set of weights."""
    match = _WEIGHTS.fullmatch(name)
    return match and match["stem"] + (match["variant"] or match["indexed"] or "")


def replace_model(folder: Path, write: Callable[[Path], None], kept: Sequence[str] = ()) -> None:
    """Have `write` fill a new folder, and move its files into `folder` once all are whole.

    The new folder starts with copies of the old one's files that `kept` names.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder / f"{_DRAFT}.lock", "another job is saving there"):
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)  # what a killed save has left
        draft = folder / _DRAFT / folder.resolve().name  # `push_to_hub` takes it for the name
        try:
            draft.mkdir(parents=True)
            for name in kept:
                if (folder / name).is_file():
                    shutil.copyfile(folder / name, draft / name)
            write(draft)
            written = [path for path in draft.rglob("*") if path.is_file()]
            for path in written:
                files.sync(path)
            for path in sorted(written, key=lambda path: ".index." in path.name):
                target = folder / path.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
        finally:
            shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        # An old model.safetensors would be loaded in place of new shards.
        new = {path.name for path in written if path.parent == draft}
        families = set(map(_family, new)) - {None}
        for name in os.listdir(folder):
            if name not in new and _family(name) in families:
                (folder / name).unlink()
        files.sync(folder)
