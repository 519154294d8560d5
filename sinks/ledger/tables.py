"""The ledger's tables as they are today. A change here needs a migration in migrations/versions.

Neither database rounds anything: GPU time is whole microseconds, money is whole 10^-9 of the currency,
and instants are milliseconds since 1970. What many entries share is stored once, and found by its digest.
"""

from typing import Any

from sqlalchemy import BigInteger, Boolean, Column, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()


def _key() -> Column[int]:
    # SQLite counts by itself only in a column that is called INTEGER.
    return Column("key", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


def _required(kind: Any, *names: str, primary_key: bool = False) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False, primary_key=primary_key) for name in names]


def _shared(name: str, *columns: Column[Any]) -> Table:
    return Table(name, metadata, _key(), Column("digest", Text, nullable=False, unique=True), *columns)


machines = _shared(
    "machines",
    *_required(Text, "node_uid", "provider_id", "capacity_type", "instance_type", "region"),
    *_required(Text, "node_pool", "gpu_model"),
)

# What no pod held has a tenant too, whose names are all empty.
tenants = _shared(
    "tenants",
    *_required(Text, "namespace", "pod", "pod_uid", "team", "cost_centre", "workload"),
    *_required(Integer, "attempt"),
    *_required(Text, "person"),
)

# Likewise, unpriced time has a price that is all nulls.
prices = _shared(
    "prices",
    *(
        Column(name, Text)
        for name in ("currency", "node_hour_price", "price_source", "price_name", "purchase")
    ),
    *_required(Boolean, "list_price"),
)

# A statement, or a correction of one. It is stored with all of its entries or not at all.
postings = Table(
    "postings",
    metadata,
    _key(),
    Column("id", Text, nullable=False, unique=True),
    *_required(Text, "kind"),  # `usage` for a statement, else the kind of its adjustment
    *_required(Text, "statement_id", "cluster", "node"),
    Column("adjustment_id", Text),
    *_required(BigInteger, "start_ms", "end_ms"),
    *_required(Text, "usage_day", "usage_month", "billing_month"),  # in the billing time zone
    *_required(Boolean, "provisional"),
    Column("capacity", Text),  # a statement's, as JSON
    Column("digest", Text),
    Index("postings_by_start", "start_ms"),
    Index("postings_by_month", "billing_month", "start_ms"),
    Index("postings_by_node", "cluster", "node", "start_ms"),
)

# The amounts of a correction's reversing entries are negative.
entries = Table(
    "entries",
    metadata,
    *_required(BigInteger, "posting", primary_key=True),
    *_required(Integer, "line", primary_key=True),
    *_required(Text, "id"),
    *_required(BigInteger, "machine", "tenant", "price"),
    *_required(Text, "state"),
    *_required(Boolean, "estimated"),
    *_required(BigInteger, "gpu_microseconds"),
    Column("cost_nanos", BigInteger),
    sqlite_with_rowid=False,
)

# The entries' sums by day, kept in the same transactions. `currency` is empty for unpriced time.
rollups = Table(
    "rollups",
    metadata,
    *_required(Text, "billing_month", "usage_day", "cluster", "kind", "state", primary_key=True),
    *_required(Text, "team", "cost_centre", "namespace", "node_pool", "gpu_model", primary_key=True),
    *_required(Text, "currency", primary_key=True),
    *_required(Boolean, "list_price", "estimated", "provisional", primary_key=True),
    # Cost is whole units plus nanos, since a month in won or rupiah does not fit 64 bits of nanos.
    *_required(BigInteger, "gpu_microseconds", "cost_units", "cost_nanos"),
    Index("rollups_by_day", "usage_day"),
    sqlite_with_rowid=False,
)

# The entries of postings that were booked together and have all of this in common. See packs.py.
packs = Table(
    "packs",
    metadata,
    _key(),  # of the first of them
    *_required(Text, "billing_month", "usage_day", "cluster", "kind"),
    *_required(BigInteger, "start_ms"),  # of the clock hour
    *_required(Boolean, "provisional"),
    *_required(Integer, "entries"),
    *_required(LargeBinary, "packed"),
    Index("packs_by_start", "start_ms"),
    Index("packs_by_month", "billing_month"),
)

adjustments = Table(
    "adjustments",
    metadata,
    *_required(Text, "id", primary_key=True),
    *_required(Text, "kind", "made_by", "reason"),
    *_required(BigInteger, "made_ms"),
    Column("undoes", Text),
    *_required(Boolean, "follows_bills"),
)

# The summed lines of every part of a bill that was ever given.
bill_pieces = Table(
    "bill_pieces",
    metadata,
    *_required(Text, "content_id", primary_key=True),
    *_required(Integer, "piece", primary_key=True),
    *_required(Integer, "pieces"),
    *_required(LargeBinary, "packed"),
)

reconciliations = Table(
    "reconciliations",
    metadata,
    *_required(Text, "id", primary_key=True),
    *_required(BigInteger, "revision"),
    *_required(Text, "record"),  # the whole step, as JSON
)

# So that clusters which share a ledger announce a budget's crossing once.
budget_crossings = Table(
    "budget_crossings", metadata, *_required(Text, "id", primary_key=True), *_required(Text, "cluster")
)

closes = Table(
    "closes",
    metadata,
    *_required(Text, "month", primary_key=True),
    *_required(Text, "closed_by", "overhead"),
    *_required(BigInteger, "closed_ms"),
    *_required(Text, "record"),  # the whole close, as JSON
)

# The clusters whose topic has a month's close, or is about to.
told = Table("told", metadata, *_required(Text, "cluster", "month", primary_key=True))

# The statements that a closed month holds, as stretches of each node's time.
covered = Table(
    "covered",
    metadata,
    *_required(Text, "cluster", "node", primary_key=True),
    *_required(BigInteger, "start_ms", primary_key=True),
    *_required(BigInteger, "end_ms"),
    *_required(Text, "month"),
)

hours = Table(
    "hours",
    metadata,
    *_required(Text, "cluster", primary_key=True),
    *_required(BigInteger, "start_ms", "end_ms", primary_key=True),
    *_required(Integer, "statements"),
)

# The gaps that connectors have declared. They may overlap.
outages = Table(
    "outages",
    metadata,
    *_required(Text, "cluster", "source", primary_key=True),
    *_required(BigInteger, "start_ms", "end_ms", primary_key=True),
)

node_labels = Table(
    "node_labels",
    metadata,
    *_required(Text, "cluster", "node_uid", primary_key=True),
    *_required(BigInteger, "since_ms", primary_key=True),
    *_required(Text, "labels"),  # as JSON
)

# A remark that stands lasts until LATEST_MS. Its end is a second row.
node_remarks = Table(
    "node_remarks",
    metadata,
    *_required(Text, "cluster", "node_uid", "kind", "about", primary_key=True),
    *_required(BigInteger, "since_ms", "until_ms", primary_key=True),
    *_required(Text, "node"),
)

endings = Table(
    "endings",
    metadata,
    *_required(Text, "cluster", "pod_uid", primary_key=True),
    *_required(Integer, "attempt", primary_key=True),
    *_required(Text, "outcome", "month"),  # the first billing month that shows it
    *_required(BigInteger, "known_ms"),
)

savings = Table(
    "savings",
    metadata,
    *_required(Text, "id", primary_key=True),
    *_required(Text, "cluster", "kind", "spell", "namespace", "workload", "team", "node"),
    *_required(BigInteger, "start_ms", "end_ms", "gpu_microseconds"),
    Column("amount_nanos", BigInteger),
    Column("currency", Text),
    *_required(Boolean, "list_price"),
    Column("ended", Text),
    Index("savings_by_start", "start_ms"),
)

# What a command has booked, until it is on its cluster's topic too.
outbox = Table(
    "outbox",
    metadata,
    _key(),
    *_required(Text, "cluster", "message_key"),
    *_required(LargeBinary, "message"),  # deflated, since a month's corrections may wait here
    Index("outbox_by_cluster", "cluster", "key"),
)

# The last message booked from each topic, written in the same transaction.
positions = Table(
    "positions",
    metadata,
    *_required(Text, "topic", primary_key=True),
    *_required(BigInteger, "last_offset"),
    *_required(LargeBinary, "last_digest"),
)

# One row.
calendar = Table("calendar", metadata, *_required(Text, "time_zone", primary_key=True))
