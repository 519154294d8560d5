"""What a report can be split by."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any

import sqlalchemy as sql

from common.errors import FallowError
from common.times import HOUR_MS
from schemas.events.ledger import HELD_STATES, State
from sinks.ledger.selection import LINES
from sinks.ledger.tables import endings, entries, machines, packs, postings, rollups, tenants

PLATFORM, UNATTRIBUTED = "(platform)", "(unattributed)"
OVERHEAD_STATES: tuple[State, ...] = "free", "stranded", "unavailable"


class Dimension(StrEnum):
    TEAM = "team"
    COST_CENTRE = "cost-centre"
    NAMESPACE = "namespace"
    PERSON = "person"
    WORKLOAD = "workload"
    POD = "pod"
    OUTCOME = "outcome"
    STATE = "state"
    CLUSTER = "cluster"
    NODE_POOL = "node-pool"
    GPU_MODEL = "gpu-model"
    NODE = "node"
    KIND = "kind"
    MONTH = "month"
    USAGE_MONTH = "usage-month"
    DAY = "day"
    HOUR = "hour"

    @property
    def field(self) -> str:
        """Its name in JSON."""
        return self.name.lower()

    @property
    def is_of_holder(self) -> bool:
        """It says who bears a cost, so time that no pod held has no value of its own."""
        return self.field in ("team", "cost_centre", "namespace", "person", "workload", "pod", "outcome")


def dimensions_of(words: Iterable[str]) -> list[Dimension]:
    """Each word may be a list with commas, in any letter case."""
    names = [name.strip().lower().replace("center", "centre") for word in words for name in word.split(",")]
    try:
        return [Dimension("-".join(name.replace("_", " ").split())) for name in names]
    except ValueError:
        raise FallowError(
            f"cannot split by {', '.join(names)}. Choose from: {', '.join(Dimension)}."
        ) from None


def _kind(kind: Any, billing_month: Any, usage_day: Any) -> sql.ColumnElement[str]:
    is_late = billing_month != sql.func.substr(usage_day, 1, 7)
    return sql.case(((kind == "usage") & is_late, "late"), else_=kind)


# An ending counts only if it was known by the billing month's end, so that a closed month stays as it is.
LINES_WITH_ENDINGS = LINES.outerjoin(
    endings,
    sql.and_(
        endings.c.cluster == postings.c.cluster,
        endings.c.pod_uid == tenants.c.pod_uid,
        endings.c.attempt == tenants.c.attempt,
        endings.c.month <= postings.c.billing_month,
    ),
)

# Over LINES_WITH_ENDINGS. All but the outcome need only LINES.
OF_ENTRIES: dict[Dimension, sql.ColumnElement[str]] = {
    Dimension.TEAM: tenants.c.team,
    Dimension.COST_CENTRE: tenants.c.cost_centre,
    Dimension.NAMESPACE: tenants.c.namespace,
    Dimension.PERSON: tenants.c.person,
    Dimension.WORKLOAD: tenants.c.workload,
    Dimension.POD: tenants.c.pod,
    Dimension.OUTCOME: sql.case(
        (entries.c.state.in_(HELD_STATES), sql.func.coalesce(endings.c.outcome, "running")), else_=""
    ),
    Dimension.STATE: entries.c.state,
    Dimension.CLUSTER: postings.c.cluster,
    Dimension.NODE_POOL: machines.c.node_pool,
    Dimension.GPU_MODEL: machines.c.gpu_model,
    Dimension.NODE: postings.c.node,
    Dimension.KIND: _kind(postings.c.kind, postings.c.billing_month, postings.c.usage_day),
    Dimension.MONTH: postings.c.billing_month,
    Dimension.USAGE_MONTH: postings.c.usage_month,
    Dimension.DAY: postings.c.usage_day,
    Dimension.HOUR: sql.cast(postings.c.start_ms - postings.c.start_ms % HOUR_MS, sql.Text),
}

OF_PACKS: dict[Dimension, sql.ColumnElement[str]] = {
    Dimension.CLUSTER: packs.c.cluster,
    Dimension.KIND: _kind(packs.c.kind, packs.c.billing_month, packs.c.usage_day),
    Dimension.MONTH: packs.c.billing_month,
    Dimension.USAGE_MONTH: sql.func.substr(packs.c.usage_day, 1, 7, type_=sql.Text),
    Dimension.DAY: packs.c.usage_day,
    Dimension.HOUR: sql.cast(packs.c.start_ms, sql.Text),
}

OF_ROLLUPS: dict[Dimension, sql.ColumnElement[str]] = {
    **{each: rollups.c[each.field] for each in Dimension if each.field in rollups.c},
    Dimension.KIND: _kind(rollups.c.kind, rollups.c.billing_month, rollups.c.usage_day),
    Dimension.MONTH: rollups.c.billing_month,
    Dimension.USAGE_MONTH: sql.func.substr(rollups.c.usage_day, 1, 7, type_=sql.Text),
    Dimension.DAY: rollups.c.usage_day,
}
