"""How each kind of GPU cuts the products up. Nothing is searched for at run time."""

from typing import NamedTuple


class Tile(NamedTuple):
    """A block's share of a product, and how it works through that."""

    rows: int
    #: 128 or 256.
    columns: int
    #: Along the summed dimension.
    step: int
    warps: int
    #: The depth of the pipeline of loads.
    stages: int
    #: The columns that go through the activation at once. Wider slices spill more registers.
    slice: int = 32


class Tiling(NamedTuple):
    """That of one kind of GPU, for all six products."""

    #: The most that it gives a block.
    shared_bytes: int
    tile: Tile


_SMALL = Tiling(99 * 1024, Tile(128, 128, 64, 8, 4))
_AMPERE = Tiling(163 * 1024, Tile(128, 256, 64, 8, 4))
_LARGE = Tiling(227 * 1024, Tile(128, 256, 64, 8, 4))

_TILINGS = {
    "sm_80": _AMPERE,
    "sm_86": _SMALL,
    "sm_89": _SMALL,
    "sm_90a": _LARGE,
    "sm_100": _LARGE,
    "sm_103": _LARGE,
    "sm_120": _SMALL,
}


def tiling_for(architecture: str) -> Tiling:
    """No GPU from sm_80 on has less shared memory than the smallest tiling takes."""
    return _TILINGS.get(architecture, _SMALL)
