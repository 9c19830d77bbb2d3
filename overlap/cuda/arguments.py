"""The arguments of a plan's kernels, in one buffer that each replay patches."""

import ctypes
import functools
import struct
from collections.abc import Callable, Hashable, Mapping
from ctypes import c_int, c_int64, c_uint32, c_uint64, c_void_p
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from overlap.cuda import driver

_ALIGNMENT = 64
#: The driver's names for the 128-byte swizzle, 256-byte L2 promotion, and 16-bit elements.
_SWIZZLE_128B, _PROMOTE_256B = 3, 3
_ELEMENTS = {torch.uint16: 1, torch.float16: 6, torch.bfloat16: 9}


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
    #: It matters only where the TMA adds.
    dtype: torch.dtype = torch.uint16

    def numbers(self) -> tuple[Any, ...]:
        """All in a row, with the tensor as its address."""
        return plus(self.tensor, 0), *self.sizes, *self.strides, *self.box, _ELEMENTS[self.dtype]


#: The field that a `TensorMap` fills.
EncodedMap = ctypes.c_uint8 * 128
#: What `struct` calls the kinds of field that can take a value of the frame.
_CODES = {c_int: "i", c_uint32: "I", c_int64: "q", c_void_p: "Q", EncodedMap: "128s"}


@functools.lru_cache(maxsize=4096)
def _encoded(numbers: tuple[int, ...]) -> bytes:
    """Of a `TensorMap`'s numbers, in their order. The allocator hands out few addresses."""
    memory, start = _aligned_memory(ctypes.sizeof(EncodedMap))
    status = driver.library().cuTensorMapEncodeTiled(
        c_void_p(start), numbers[9], 3, c_void_p(numbers[0]),
        (c_uint64 * 3)(*numbers[1:4]), (c_uint64 * 2)(*numbers[4:6]),
        (c_uint32 * 3)(*numbers[6:9]), (c_uint32 * 3)(1, 1, 1),
        0, _SWIZZLE_128B, _PROMOTE_256B, 0,
    )  # fmt: skip
    driver.check(status, "cuTensorMapEncodeTiled")
    return bytes(memory)


def _aligned_memory(size: int) -> tuple[memoryview, int]:
    memory = ctypes.create_string_buffer(size + _ALIGNMENT)
    skipped = -ctypes.addressof(memory) % _ALIGNMENT
    return memoryview(memory).cast("B")[skipped:][:size], ctypes.addressof(memory) + skipped


class Arguments:
    """Structs are added first. Then `bind` gives them their place, and their values.

    It writes them whole, with one `struct` call. NumPy would do no more work, but a pass meets it
    with cold caches, and then it takes several times as long.
    """

    def __init__(self) -> None:
        self._content = bytearray()
        #: Where a value goes, the field's type, and the value.
        self._patches: list[tuple[int, Any, Ref | TensorMap]] = []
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
        if isinstance(value, Ref | TensorMap):
            self._patches.append((offset, kind, value))
        elif issubclass(kind, ctypes.Structure):
            kinds = dict(kind._fields_)
            for name, part in (value if isinstance(value, Mapping) else value._asdict()).items():
                self._fill(offset + getattr(kind, name).offset, kinds[name], part)
        elif issubclass(kind, ctypes.Array):
            assert len(value) <= kind._length_
            for number, part in enumerate(value):
                self._fill(offset + number * ctypes.sizeof(kind._type_), kind._type_, part)
        else:
            if isinstance(value, np.ndarray):
                value = value.ctypes.data
            content = bytes(kind(value.data_ptr() if isinstance(value, Tensor) else value))
            self._content[offset : offset + len(content)] = content

    def bind(self, frame: Any) -> None:
        """Write the frame's values into the structs. The driver copies those when it launches."""
        if not self.address:
            self._lay_out(frame)
        values = [0 if tensor is None else tensor.data_ptr() for tensor in self._tensors(frame)]
        values += self._numbers(frame)
        for numbers in self._lists(frame):
            values += numbers
        values += self._constants
        values += [values[at] * scale + offset for at, scale, offset in self._derived]
        values += [_encoded(numbers(values)) for numbers in self._maps]
        self._write(*self._in_order(values))

    def _lay_out(self, frame: Any) -> None:
        """Give each value a position in the list that `bind` builds."""
        layout, parts, end = "=", list[Any](), 0
        for offset, kind, value in sorted(self._patches, key=itemgetter(0)):
            layout += f"{offset - end}s{_CODES[kind]}"
            parts += bytes(self._content[end:offset]), value
            end = offset + ctypes.sizeof(kind)
        layout += f"{len(self._content) - end}s"
        parts.append(bytes(self._content[end:]))

        maps = {_name(part): part.numbers() for part in parts if isinstance(part, TensorMap)}
        simple = [part for part in parts if not isinstance(part, TensorMap)]
        simple += [number for numbers in maps.values() for number in numbers]
        refs = [part for part in simple if isinstance(part, Ref)]
        first, count = self._find_values(frame, refs)
        self._constants = list(dict.fromkeys(part for part in simple if not isinstance(part, Ref)))
        plain = {_name(ref): first[ref._path] + (ref._index or 0) for ref in refs}
        derived = {_name(ref): ref for ref in refs if (ref._scale, ref._offset) != (1, 0)}
        self._derived = [(plain[name], ref._scale, ref._offset) for name, ref in derived.items()]
        position = plain | {
            name: at for at, name in enumerate((*self._constants, *derived, *maps), count)
        }
        self._maps = [itemgetter(*(position[_name(n)] for n in each)) for each in maps.values()]
        self._in_order = _getter(itemgetter, [position[_name(part)] for part in parts])
        memory, self.address = _aligned_memory(len(self._content))
        self._write = functools.partial(struct.Struct(layout).pack_into, memory, 0)

    def _find_values(self, frame: Any, refs: list[Ref]) -> tuple[dict[str, int], int]:
        """The first frame shows which are tensors, numbers and lists, and how long those are.

        Returns the position of each, and how many values they make.
        """
        found = {ref._path: attrgetter(ref._path)(frame) for ref in refs}
        numbers = [path for path, value in found.items() if isinstance(value, int)]
        lists = [path for path, value in found.items() if isinstance(value, list)]
        tensors = [path for path, value in found.items() if not isinstance(value, int | list)]
        self._tensors, self._numbers, self._lists = (
            _getter(attrgetter, paths) for paths in (tensors, numbers, lists)
        )
        first, count = {}, 0
        for path in (*tensors, *numbers, *lists):
            first[path] = count
            count += len(found[path]) if path in lists else 1
        return first, count


def _name(part: Any) -> Hashable:
    """Equal for parts of the arguments that always have the same value."""
    if isinstance(part, TensorMap):
        return tuple(map(_name, part.numbers()))
    return repr(part) if isinstance(part, Ref) else part


def _getter(kind: Any, keys: list[Any]) -> Callable[[Any], tuple[Any, ...]]:
    """`attrgetter` or `itemgetter`, which give a tuple only for two keys or more."""
    if len(keys) > 1:
        return kind(*keys)
    getters = list(map(kind, keys))
    return lambda source: tuple([getter(source) for getter in getters])


def fields_of(kind: type, names: str) -> list[tuple[str, type]]:
    """Fields of one C type, for a kernel's `Args`."""
    return [(name, kind) for name in names.split()]
