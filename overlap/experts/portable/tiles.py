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


class Tiles(NamedTuple):
    """The table of one kind of GPU."""

    #: The most that it gives a block.
    shared_bytes: int
    #: For all products but those in `others`.
    usual: Tile
    others: tuple[tuple[str, Tile], ...] = ()

    def of(self, product: str) -> Tile:
        """That of one of the six products."""
        return dict(self.others).get(product, self.usual)


_SMALL = Tiles(99 * 1024, Tile(128, 128, 64, 8, 4))
_AMPERE = Tiles(163 * 1024, Tile(128, 256, 64, 8, 4))
_LARGE = Tiles(227 * 1024, Tile(128, 256, 64, 8, 4))

TABLES = {
    "sm_80": _AMPERE,
    "sm_86": _SMALL,
    "sm_89": _SMALL,
    "sm_90a": _LARGE,
    "sm_100": _LARGE,
    "sm_103": _LARGE,
    "sm_120": _SMALL,
}


def tiles_for(architecture: str) -> Tiles:
    """No GPU from sm_80 on has less shared memory than the smallest table takes."""
    return TABLES.get(architecture, _SMALL)
