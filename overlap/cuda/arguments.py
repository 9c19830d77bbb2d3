"""The arguments of a plan's kernels, in one buffer that each replay patches."""

import ctypes
from collections.abc import Callable, Mapping
from ctypes import c_uint32, c_uint64, c_void_p
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from overlap.cuda import driver

_ALIGNMENT = 64
#: The driver's names for 16-bit elements, the 128-byte swizzle and 256-byte L2 promotion.
_UINT16, _SWIZZLE_128B, _PROMOTE_256B = 1, 3, 3


class Ref:
    """A value of the frame: a tensor, None, a number, or an item of a list of numbers.

    In a kernel's arguments a tensor is its address. Addresses and numbers can be scaled and offset.
    """

    __slots__ = ("_index", "_offset", "_path", "_scale")

    def __init__(self, path: str, index: int | None = None, scale: int = 1, offset: int = 0):
        self._path, self._index, self._scale, self._offset = path, index, scale, offset

    def __getattr__(self, name: str) -> "Ref":
        if name.startswith("__"):
            raise AttributeError(name)
        return Ref(f"{self._path}.{name}".lstrip("."))

    def __getitem__(self, index: int) -> "Ref":
        return Ref(self._path, index)

    def __add__(self, more: int) -> "Ref":
        return Ref(self._path, self._index, self._scale, self._offset + more)

    def __mul__(self, factor: int) -> "Ref":
        return Ref(self._path, self._index, self._scale * factor, self._offset * factor)

    def __repr__(self) -> str:
        return f"Ref({self._path!r}, {self._index}, {self._scale}, {self._offset})"

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} has no value until its plan runs")

    __iter__ = None

    def getter(self) -> Callable[[Any], Any]:
        """What finds the value itself in a frame."""
        assert (self._index, self._scale, self._offset) == (None, 1, 0)
        return attrgetter(self._path) if self._path else lambda frame: frame


#: The frame itself. Code that is lowered treats it as it would the real object.
FRAME: Any = Ref("")


def plus(address: Any, size: int) -> Any:
    """The address that lies `size` bytes into a tensor, or into a `Ref` of one."""
    return (address.data_ptr() if isinstance(address, Tensor) else address) + size


class TensorMap(NamedTuple):
    """What the TMA needs to know of a tensor of 16-bit elements. Sizes run from the innermost."""

    tensor: Any
    sizes: tuple[Any, Any, Any]
    #: In bytes, of the two outer dimensions.
    strides: tuple[Any, Any]
    box: tuple[int, int, int]


#: The field that a `TensorMap` fills.
EncodedMap = ctypes.c_uint8 * 128


class _Encoding(ctypes.Structure):
    _fields_ = (
        ("encoded", EncodedMap),
        ("tensor", c_void_p),
        ("sizes", c_uint64 * 3),
        ("strides", c_uint64 * 2),
        ("box", c_uint32 * 3),
        ("steps", c_uint32 * 3),
    )


class Arguments:
    """Structs are added first. Then `bind` gives them their place, and their values."""

    def __init__(self) -> None:
        self._content = bytearray()
        #: Where a value goes, its size in bytes, and the value.
        self._patches: list[tuple[int, int, Ref]] = []
        #: Where each distinct tensor map is encoded, and the fields that get a copy.
        self._maps: dict[str, tuple[int, list[int]]] = {}
        self.address = 0

    def add(self, kind: type[ctypes.Structure], fields: Mapping[str, Any]) -> int:
        """Returns the struct's offset from `address`."""
        offset, size = len(self._content), ctypes.sizeof(kind)
        self._content += bytes(size + -size % _ALIGNMENT)
        self._fill(offset, kind, fields)
        return offset

    def _fill(self, offset: int, kind: Any, value: Any) -> None:
        if value is None:
            return
        if isinstance(value, TensorMap):
            self._copy_map(offset, value)
        elif issubclass(kind, ctypes.Structure):
            kinds = dict(kind._fields_)
            for name, part in (value if isinstance(value, Mapping) else value._asdict()).items():
                self._fill(offset + getattr(kind, name).offset, kinds[name], part)
        elif issubclass(kind, ctypes.Array):
            assert len(value) <= kind._length_
            for number, part in enumerate(value):
                self._fill(offset + number * ctypes.sizeof(kind._type_), kind._type_, part)
        elif isinstance(value, Ref):
            self._patches.append((offset, ctypes.sizeof(kind), value))
        else:
            if isinstance(value, np.ndarray):
                value = value.ctypes.data
            content = bytes(kind(value.data_ptr() if isinstance(value, Tensor) else value))
            self._content[offset : offset + len(content)] = content

    def _copy_map(self, offset: int, tensor_map: TensorMap) -> None:
        key = repr(tensor_map._replace(tensor=plus(tensor_map.tensor, 0)))
        if key not in self._maps:
            self._maps[key] = self.add(_Encoding, {**tensor_map._asdict(), "steps": (1, 1, 1)}), []
        self._maps[key][1].append(offset)

    def bind(self, frame: Any) -> None:
        """Write the frame's values into the structs. The driver copies those when it launches."""
        if not self.address:
            self._lay_out(frame)
        if self._patches:
            values = [0 if tensor is None else tensor.data_ptr() for tensor in self._tensors(frame)]
            values += self._numbers(frame)
            for numbers in self._lists(frame):
                values += numbers
            self._values[:] = values
            patched = self._values[self._sources] * self._scales + self._offsets
            self._halves[self._targets] = patched.view(np.uint32)[self._taken]
        if self._maps:
            for encode in self._encoders:
                if status := encode():
                    driver.check(status, "cuTensorMapEncodeTiled")
            self._lines[self._copies] = self._lines[self._originals]

    def _lay_out(self, frame: Any) -> None:
        size = len(self._content)
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        memory[:] = self._content
        self._halves, self._lines = memory.view(np.uint32), memory.reshape(-1, _ALIGNMENT)
        if self._patches:
            self._index_values(frame)
        self.address = memory.ctypes.data
        self._encoders = [self._encoder(offset) for offset, _ in self._maps.values()]
        self._originals, self._copies = (
            np.array(
                [
                    (original // _ALIGNMENT + line, copy // _ALIGNMENT + line)
                    for original, copies in self._maps.values()
                    for copy in copies
                    for line in range(ctypes.sizeof(EncodedMap) // _ALIGNMENT)
                ],
                np.intp,
            )
            .reshape(-1, 2)
            .T
        )

    def _index_values(self, frame: Any) -> None:
        """The first frame shows which values are tensors, numbers and lists, and how long."""
        found = {ref._path: attrgetter(ref._path)(frame) for _, _, ref in self._patches}
        numbers = [path for path, value in found.items() if isinstance(value, int)]
        lists = [path for path, value in found.items() if isinstance(value, list)]
        tensors = [path for path, value in found.items() if not isinstance(value, int | list)]
        self._tensors, self._numbers, self._lists = map(_getter, (tensors, numbers, lists))
        first, count = {}, 0
        for path in (*tensors, *numbers, *lists):
            first[path] = count
            count += len(found[path]) if path in lists else 1
        self._values = np.zeros(count, np.int64)
        refs = [ref for _, _, ref in self._patches]
        self._sources = np.array([first[ref._path] + (ref._index or 0) for ref in refs])
        self._scales = np.array([ref._scale for ref in refs])
        self._offsets = np.array([ref._offset for ref in refs])
        halves = [
            (offset // 4 + half, 2 * number + half)
            for number, (offset, size, _) in enumerate(self._patches)
            for half in range(size // 4)
        ]
        self._targets, self._taken = np.array(halves).T.copy()

    def _encoder(self, offset: int) -> Callable[[], int]:
        def at(name: str) -> int:
            return self.address + offset + getattr(_Encoding, name).offset

        return partial(
            driver.library().cuTensorMapEncodeTiled,
            c_void_p(at("encoded")), _UINT16, 3, c_void_p.from_address(at("tensor")),
            *(c_void_p(at(name)) for name in ("sizes", "strides", "box", "steps")),
            0, _SWIZZLE_128B, _PROMOTE_256B, 0,
        )  # fmt: skip


def _getter(paths: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """`attrgetter`, which gives a tuple only for two paths or more."""
    if len(paths) > 1:
        return attrgetter(*paths)
    getters = list(map(attrgetter, paths))
    return lambda frame: tuple([getter(frame) for getter in getters])


def fields_of(kind: type, names: str) -> list[tuple[str, type]]:
    """Fields of one C type, for a kernel's `Args`."""
    return [(name, kind) for name in names.split()]
