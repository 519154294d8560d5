"""A part of a bill, summed as far as booking it allows. Ledgers store these, so fields may only be added."""

from collections import Counter
from decimal import Decimal
from functools import lru_cache

from msgspec import Struct

from connectors.bills.lines import Pool
from schemas.records.prices import Purchase

Meters = tuple[tuple[str, int], ...]


class Charge(Struct, array_like=True, gc=False):
    """What an instance's running time cost within some whole clock hours."""

    start_ms: int
    end_ms: int
    cost_nanos: int = 0
    purchase: Purchase = "on-demand"
    meters: Meters = ()
    is_priced: bool = False  # else its lines have no amounts at all, and it is paid for elsewhere

    @property
    def used_ms(self) -> int | None:
        """How long it ran, if the bill says. A licence counts the same hours again, on its own meter."""
        return max((used_ms for _, used_ms in self.meters), default=None)

    @property
    def metered_ms(self) -> int:
        """No less than it ran, even if it changed meters in mid-period."""
        return sum(used_ms for _, used_ms in self.meters)

    def add(self, other: "Charge") -> None:
        self.start_ms, self.end_ms = min(self.start_ms, other.start_ms), max(self.end_ms, other.end_ms)
        self.cost_nanos += other.cost_nanos
        self.purchase = max(self.purchase, other.purchase, key=("on-demand", "spot", "committed").index)
        self.meters = _add_meters(self.meters, other.meters)
        self.is_priced |= other.is_priced


class BilledInstance(Struct, omit_defaults=True):
    """One that is not known to have GPUs has a single charge, and a single amendment, for all of its time."""

    project: str = ""
    gpu_type: str = ""
    pool: Pool | None = None  # of a Capacity Block that it may run in
    reservation: str = ""
    charges: list[Charge] = []  # in order of time
    amendments: list[Charge] = []


class Committed(Struct, array_like=True, gc=False):
    """A commitment's fee, or the running time that one has covered with what that would have cost."""

    pool: Pool
    start_ms: int
    end_ms: int
    whose: str  # a fee's reservation, or the covered instance; empty for all that are not known to have GPUs
    unit: str
    quantity: Decimal = Decimal(0)
    nanos: int = 0


class Loose(Struct, array_like=True, gc=False):
    """Money that is of GPUs, but of no instance."""

    kind: str  # the name of a LineKind
    time_ms: int
    nanos: int


class Sums(Struct, kw_only=True):
    """Each line is rounded to 10^-9. The instances, fees, loose amounts and rest add up to the total."""

    billing_start_ms: int = 0
    running_end_ms: int = 0
    instances: dict[str, BilledInstance] = {}
    fees: list[Committed] = []
    covered: list[Committed] = []
    loose: list[Loose] = []
    rest_nanos: dict[str, int] = {}  # by the name of a LineKind
    rounding_nanos: int = 0
    total_nanos: int = 0  # amortised


@lru_cache(4096)  # so that a million charges share their equal parts
def _add_meters(first: Meters, second: Meters) -> Meters:
    sums = Counter(dict(first))
    sums.update(dict(second))
    return tuple(sorted(sums.items()))
