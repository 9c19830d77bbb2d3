"""What the two kinds of buffer have in common: their life, and the checks of their arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from overlap.deep_ep import lane
from overlap.errors import ConfigError, InputError, OverlapError
from overlap.runtime.ordered import Routing

T = TypeVar("T", bound=type)
#: Plain rows, or FP8 values with their scales.
Tokens = Tensor | tuple[Tensor, Tensor]

USUAL_SMS = 20
_PLAIN = (torch.bfloat16, torch.float16, torch.float32)


def refuse(what: str, /, *_: Any, **__: Any) -> NoReturn:
    """Raise for a part of DeepEP's interface that is not there."""
    raise ConfigError(f"overlap.deep_ep does not have {what}: see docs/deep_ep.md")


def leaves_out(*names: str) -> Callable[[T], T]:
    """Give a class methods that only say that they are not there."""

    def decorate(kind: T) -> T:
        for name in names:
            setattr(kind, name, staticmethod(partial(refuse, f"{kind.__name__}.{name}")))
        return kind

    return decorate


def require_count(name: str, value: Any, least: int) -> None:
    """Raise unless it is an integer of at least that."""
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}")


def round_up(count: Any, step: int) -> Any:
    """For an integer or a tensor of them."""
    return (count + step - 1) // step * step


def count_ids(ids: Tensor, count: int) -> Tensor:
    """How often each of 0 to `count` - 1 occurs, as int32. `bincount` would wait for the GPU."""
    bins = torch.where((ids >= 0) & (ids < count), ids, count).flatten().long()
    ones = torch.ones_like(bins, dtype=torch.int32)
    return ones.new_zeros(count + 1).scatter_add_(0, bins, ones)[:count]


def as_tokens(parts: list[Tensor]) -> Tokens:
    """The reverse of `BufferBase._parts`."""
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def padded(picks: Tensor, rows: int, value: int) -> Tensor:
    """A copy with at least so many rows. The caller may change it, and the handle keeps its own."""
    return torch.nn.functional.pad(picks, (0, 0, 0, max(0, rows - len(picks))), value=value)


class BufferBase:
    """It holds no memory itself: the runtime's buffers grow as calls need."""

    def __init__(self, group: ProcessGroup, sms: int, explicitly_destroy: bool) -> None:
        self._open: lane.CommLane | None = lane.of(group, sms)
        self._open.buffers += 1
        self.group, self.explicitly_destroy = group, explicitly_destroy

    @property
    def _lane(self) -> lane.CommLane:
        if self._open is None:
            raise OverlapError("this buffer has been destroyed")
        return self._open

    def destroy(self) -> None:
        """End its use. With the last buffer of a group, that group's memory is freed."""
        ended, self._open = self._open, None
        if ended is not None:
            ended.buffers -= 1
            if not ended.buffers:
                ended.runtime.close()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of the last call. Each SM count has its own, and a CPU has none."""
        return self._lane.stream.queue

    def _require(self, name: str, value: Any, *shape: int | None) -> Tensor:
        """A tensor on the runtime's device. None in the shape is any size."""
        fits = isinstance(value, Tensor) and value.dim() == len(shape)
        if not fits or any(size not in (None, value.shape[at]) for at, size in enumerate(shape)):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            got = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(f"{name} must be a tensor of [{wanted}], not {got}")
        if value.device != (device := self._lane.engine.device):
            raise InputError(f"{name} is on {value.device}, but the buffer is on {device}")
        return value

    def _plain(
        self, name: str, x: Any, rows: int | None = None, width: int | None = None
    ) -> Tensor:
        if self._require(name, x, rows, width).dtype not in _PLAIN or not x.shape[1]:
            raise InputError(
                f"{name} must have columns of bf16, fp16 or fp32, not {x.shape[1]} of {x.dtype}"
            )
        return x

    def _parts(self, x: Any) -> list[Tensor]:
        """A dispatch's `x`, checked: the rows, and after FP8 rows their scales."""
        if not isinstance(x, tuple):
            return [self._plain("x", x)]
        if len(x) != 2 or self._require("x[0]", x[0], None, None).dtype != torch.float8_e4m3fn:
            raise InputError("as a tuple, x must be rows of float8_e4m3fn and their scales")
        return [x[0], self._require("x[1]", x[1], len(x[0]), None)]

    def _biases(self, bias: Any, routing: Routing, x: Tensor) -> list[Tensor]:
        given = bias if isinstance(bias, tuple) else (bias,)
        return [self._plain("bias", b, routing.tokens, x.shape[1]) for b in given if b is not None]

    def _routing(self, handle: Any) -> Routing:
        routing = getattr(handle, "routing", None)
        if not isinstance(routing, Routing) or routing.call.engine is not self._lane.engine:
            raise InputError("handle must come from a dispatch among this buffer's group")
        return routing
