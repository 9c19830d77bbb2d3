import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from overlap.a2a.ops.kernels import copy_source
from overlap.cuda import cache, compiler, packages
from overlap.errors import DeviceError

SOURCE = copy_source(False, 16)


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """A cold cache, and the list of what has been compiled."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    made, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *a: made.append(a) or build(*a))
    return made


def test_each_variant_is_compiled_once(builds):
    wanted = [(SOURCE, "sm_80"), (SOURCE, "sm_89"), (copy_source(False, 4), "sm_80")]
    first, again = ([cache.cubin(*variant) for variant in wanted] for _ in range(2))
    assert first == again
    assert len(set(first)) == len(builds) == 3


def test_a_truncated_entry_is_replaced(builds):
    whole = cache.cubin(SOURCE, "sm_80")
    (entry,) = cache.directory().iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cubin(SOURCE, "sm_80") == cache.cubin(SOURCE, "sm_80") == whole
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_is_done_without(builds):
    cache.directory().write_text("a file is in the way")
    assert cache.cubin(SOURCE, "sm_80").startswith(b"\x7fELF")


def test_racing_writers_leave_one_whole_entry(builds):
    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(lambda _: cache.cubin(SOURCE, "sm_80"), range(8)))) == 1
    assert len(list(cache.directory().iterdir())) == 1


def test_arguments_that_differ_from_the_kernels_do_not_compile():
    class Swapped(ctypes.Structure):
        _fields_ = (*SOURCE.arguments._fields_[:-2], *SOURCE.arguments._fields_[:-3:-1])

    with pytest.raises(DeviceError, match="static assertion failed"):
        compiler.build(replace(SOURCE, arguments=Swapped), "sm_80")


def test_a_missing_package_says_what_to_install():
    with pytest.raises(DeviceError, match=r'pip install "moe-overlap\[cu1[23]\]"'):
        packages.require("a_package_that_is_not_there")
