"""What is known of the link inside a node, and what the settings make of that."""

from typing import Literal, NamedTuple, Self

from overlap.config import RuntimeConfig

#: For PCIe that has not been timed.
PCIE_BYTES_IN_FLIGHT = 42 * 1024
#: GB/s. It lies between any PCIe and any NVLink switch. A slower link has to be paced.
FAST = 100.0
#: The copy engines make the host wait for the counts, so they must be this much faster.
_ENGINES_MARGIN = 1.05

Mover = Literal["sms", "copy_engines"]


class Rates(NamedTuple):
    """GB/s each way, while every rank sends and receives."""

    kernels: float
    engines: float
    #: What one SM adds.
    sm: float
    #: What keeps it busy; 0 on a fast link.
    bytes_in_flight: int

    def engines_win(self) -> bool:
        """On a fast link their packing and the host's wait cost more than they could gain."""
        return self.kernels < FAST and self.engines > _ENGINES_MARGIN * self.kernels

    @property
    def best(self) -> float:
        """That of the better mover."""
        return self.engines if self.engines_win() else self.kernels


class Link(NamedTuple):
    """How rows cross it. Nothing that follows from `rates` may change a result's bits."""

    #: Whether it is known, with no timing, to be PCIe. Chunks and pieces depend on this alone.
    pcie: bool
    #: None on CPUs, and where ranks share a GPU.
    rates: Rates | None = None
    mover: Mover = "sms"
    #: 0 is no limit.
    bytes_in_flight: int = 0
    #: The rate to which a mirror has slowed it.
    slowed_to: float | None = None

    def under(self, config: RuntimeConfig) -> Self:
        """With `auto` resolved."""
        rates, mover, pace = self.rates, config.mover, config.bytes_in_flight
        if mover == "auto":
            # Whoever reserves SMs for the traffic means them to carry it.
            reserved = config.comm_sms != "auto" and config.partition != "off"
            possible = not (reserved or config.capacity_factor or config.link_gb_s)
            mover = "copy_engines" if possible and rates and rates.engines_win() else "sms"
        if pace is None:
            pace = rates.bytes_in_flight if rates else PCIE_BYTES_IN_FLIGHT * self.pcie
        return self._replace(mover=mover, bytes_in_flight=pace, slowed_to=config.link_gb_s)

    @property
    def gb_s(self) -> float | None:
        """The rate of the mover in use, if it was measured."""
        if self.rates is None:
            return None
        rate = self.rates.engines if self.mover == "copy_engines" else self.rates.kernels
        return min(rate, self.slowed_to or rate)

    def __str__(self) -> str:
        how = "the copy engines" if self.mover == "copy_engines" else "SMs"
        if self.mover == "sms" and self.bytes_in_flight:
            how += f" with {self.bytes_in_flight / 1024:.0f} KiB in flight"
        slowed = f", slowed to {self.slowed_to:g} GB/s" if self.slowed_to else ""
        if (rates := self.rates) is None:
            return f"rows move by {how}{slowed}; the link was not timed"
        return (
            f"rows move by {how}{slowed}; the link gave {rates.kernels:.0f} GB/s by SMs "
            f"({rates.sm:.0f} for each) and {rates.engines:.0f} by the copy engines"
        )
