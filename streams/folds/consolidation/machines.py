"""What the fold remembers of each node and NodeClaim. Times of 0 are unknown."""

from fractions import Fraction

from msgspec import Struct

from schemas.events.consolidation import KARPENTER, Blocker, Successor
from schemas.records.karpenter import Decision, Replacement
from schemas.records.prices import Price


def avoidable_of(price: Price) -> Fraction:
    """What stops being paid each hour when a node goes."""
    return Fraction(0 if price.committed else price.node_hour)


class Known(Struct, kw_only=True, omit_defaults=True):
    """What objects and log lines may tell of a node and of its claim alike."""

    name: str
    pool: str = ""
    instance_type: str = ""
    capacity_type: str = ""
    provider_id: str = ""
    cards: int | None = None
    price: Price | None = None
    created_ms: int = 0
    mentioned_ms: int = 0
    replaces: str = ""  # the command that it has been matched to

    def fill_from(self, other: "Known") -> None:
        self.pool = self.pool or other.pool
        self.instance_type = self.instance_type or other.instance_type
        self.capacity_type = self.capacity_type or other.capacity_type
        self.provider_id = self.provider_id or other.provider_id
        self.price = self.price or other.price
        self.cards = self.cards or (self.cards if other.cards is None else other.cards)


class KnownClaim(Known, kw_only=True):
    node: str = ""
    linked: bool = False  # a machine has it as its claim
    expires_ms: int = 0
    reconcile_id: str = ""
    is_replacement: bool | None = None


class Settlement(Struct):
    """One node's part in what a command saves."""

    saving_per_hour: str | None
    list_price: bool
    replacements: list[Successor] = []
    cards: str = "0"  # the node's, less its part of theirs, as a fraction


class Attempt(Struct, kw_only=True, omit_defaults=True):
    """One try at removing one node."""

    number: int  # among its machine's
    started_ms: int
    noticed_ms: int  # the end of the minute in which the fold learnt of it
    command: str  # shared by the nodes that go together
    autoscaler: str = KARPENTER
    reason: str = ""
    decision: Decision | None = None
    decided_ms: int = 0  # the time of its line in the log, which gives the next three
    command_id: str = ""
    reconcile_id: str = ""
    wanted: Replacement | None = None
    marks: list[str] = []  # what Karpenter has put on the objects for it
    failed_ms: int = 0
    error: str = ""
    settlement: Settlement | None = None
    start_told: bool = False
    outcome_told: bool = False


class NodeVerdict(Struct, frozen=True):
    blocked: bool
    reason: str
    blockers: tuple[Blocker, ...] = ()


class Told(Struct):
    """What the last event said of a node that is a candidate or blocked."""

    verdict: NodeVerdict
    at_ms: int
    saving_per_hour: str | None
    consolidate_after: str | None
    expected_ms: int | None


class Remark(Struct):
    """Karpenter's own word on why it leaves a node alone."""

    reason: str
    message: str
    happened_ms: int


class Machine(Known, kw_only=True):
    """One life of a node name."""

    named_ms: int = 0  # from when the name means this machine
    uid: str = ""  # of its Node, if that was seen
    claim: str = ""
    group: str = ""  # the name of its node group, where it has no NodePool
    expires_ms: int = 0
    pod_came_ms: int = 0
    pod_went_ms: int = 0
    empty_ms: int = 0  # since when it has been ready and empty
    leaving_ms: int = 0  # when its deletion began
    gone_ms: int = 0
    attempts: list[Attempt] = []
    told: Told | None = None
    remark: Remark | None = None
    arrival_counted: bool = False

    @property
    def is_managed(self) -> bool:
        return bool(self.pool or self.claim)

    @property
    def pod_event_ms(self) -> int:
        return max(self.pod_came_ms, self.pod_went_ms)

    @property
    def open_attempt(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and not self.attempts[-1].failed_ms else None

    @property
    def is_going(self) -> bool:
        return bool(self.leaving_ms or self.gone_ms or (self.attempts and self.open_attempt))

    @property
    def avoidable_per_hour(self) -> Fraction | None:
        return avoidable_of(self.price) if self.price else None

    def fill_from(self, other: Known) -> None:
        price = self.price
        super().fill_from(other)
        if self.uid:  # the ledger's price is the Node's, even if that is none
            self.price = price
