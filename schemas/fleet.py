"""Records between the folds: of the fleet topic, and of the relay topic that follows it."""

from msgspec import Struct

from schemas.events import IdleEvent
from schemas.ledger import Source, State, Statement
from schemas.lifecycle import Change, Count, Positive
from schemas.objects import ObjectRecord
from schemas.policies import Rule
from schemas.prices import Price
from schemas.times import Instant


class Terms(Struct, frozen=True, array_like=True, cache_hash=True):
    """What the node was, and what it cost."""

    node_uid: str
    cards: Positive
    parts_per_card: Positive
    price: Price | None
    provider_id: str
    capacity_type: str
    instance_type: str
    region: str
    node_pool: str
    gpu_model: str


class Tenant(Struct, frozen=True, array_like=True, order=True):
    uid: str = ""
    namespace: str = ""
    pod: str = ""
    team: str = ""
    workload: str = ""
    cost_centre: str = ""
    attempt: Count = 0


class Account(Struct, frozen=True, array_like=True, cache_hash=True):
    terms: Terms
    tenant: Tenant | None
    state: State
    estimated: bool


class Term(Struct, array_like=True):
    """A stretch of time in which the node had these terms."""

    start_ms: Instant
    end_ms: Instant
    terms: Terms


class Vacancy(Struct, array_like=True):
    """A stretch of time in which this much of a node was free."""

    start_ms: Instant
    end_ms: Instant
    account: Account
    parts: Count


class Tally(Change, kw_only=True):
    """A node's hour, or the part of it so far, before any rounding. `time_ms` starts its last minute."""

    cluster: str
    node: str
    provisional: bool
    start_ms: Instant
    end_ms: Instant
    terms: list[Term]
    part_ms: list[tuple[Account, int]]
    vacancies: list[Vacancy]
    repeats: bool = False  # each later hour is like this one, and has no tally, until the node is `Stirred`


class Stirred(Change, kw_only=True):
    """The node's last tally no longer repeats. It sends its own again, beginning with the open hour's."""

    node: str


class Repeat(Struct, tag_field="type", tag="repeat"):
    """On an abridged ledger topic it stands for a node's statements, from the open hour until the next."""

    node: str
    draft: Statement | None  # of the hour before, with keys in place of its entries' ids; None for no more


class Found(Change, kw_only=True):
    """An idle event. `time_ms` starts the minute that decided it."""

    event: IdleEvent


class Ruled(Change, kw_only=True):
    """The reclaim rule that applies to a pod from now on."""

    uid: str
    rule: Rule | None
    newer: str = ""  # the name of today's rule, if the pod started before it and is spared some or all of it


class Missed(Change, kw_only=True):
    """A connector was out. `time_ms` starts the minute in which that began."""

    source: Source
    since_ms: Instant
    until_ms: Instant


FleetRecord = Found | Ruled | Tally | Stirred | Missed
RelayRecord = Found | ObjectRecord
