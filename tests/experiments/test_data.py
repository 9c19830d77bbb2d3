"""Training text as people have it."""

import bz2
import gzip
import lzma
import os
import shutil
from pathlib import Path

import pytest

from overlap.config import TrainConfig
from overlap.errors import ConfigError
from overlap.experiments.data import Text

WORDS = "Un caf\xe9, s'il vous pla\xeet.\r\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, seq_len=8):
    Path("t").write_bytes(content)
    return Text(TrainConfig(text="t", seq_len=seq_len, global_batch=1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_the_shortest_text_is_read_byte_for_byte(encoding):
    content = WORDS.encode(encoding)
    assert read(content, len(content) - 1).batch(1, 0, 1).tolist() == [list(content)]


@pytest.mark.parametrize("size", [0, 8])
def test_a_shorter_one_is_refused(size):
    with pytest.raises(ConfigError, match=f"^train.text: t has {size} bytes, .* at least 9"):
        read(b"a" * size)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_wide_characters_get_a_warning(encoding):
    with pytest.warns(UserWarning, match="t looks like UTF-16"):
        read(("In French: " + WORDS).encode(encoding))


@pytest.mark.parametrize(("kind", "module"), [("gzip", gzip), ("bzip2", bz2), ("xz", lzma)])
def test_compressed_text_is_refused(kind, module):
    with pytest.raises(ConfigError, match=f"t is packed as {kind}"):
        read(module.compress(WORDS.encode()))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("folder", "folder is a folder"),
        ("pipe", "pipe is a pipe"),
        ("all.zip", "all.zip is packed as zip"),
        ("absent", "cannot read absent: No such file"),
        ("C:\temp\new", r"cannot read 'C:\temp\new': No such file"),
        ("a\0", r"cannot read 'a\x00': embedded null"),
    ],
)
def test_what_is_no_text_file_gets_one_line(name, message):
    os.mkfifo("pipe")
    Path("folder").mkdir()
    Path("folder/t").write_bytes(WORDS.encode())
    shutil.make_archive("all", "zip", "folder")
    with pytest.raises(ConfigError) as caught:
        Text(TrainConfig(text=name))
    assert str(caught.value).startswith(f"train.text: {message}")


def test_a_text_may_be_larger_than_memory():
    with open("t", "wb") as file:
        file.truncate(2**40)
    text = Text(TrainConfig(text="t", seq_len=4, global_batch=2))
    os.remove("t")
    assert (len(text), text.batch(1, 0, 1).tolist()) == (2**40, [[0] * 5] * 2)
