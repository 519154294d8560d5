"""Every metric that Fallow exports, with its value in this process. docs/monitoring.md lists the same.

The roles write here, and fallow/monitoring reads from another thread. A gauge that nobody has set has no
series, so each process exports only what its own roles know. Every series also gets the label `cluster`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Labels = tuple[str, ...]
# An age is set to an instant in milliseconds. A scrape gives the seconds since, so it grows by itself.
Kind = Literal["counter", "gauge", "age"]

ALL: list["Metric"] = []


@dataclass(eq=False)
class Metric:
    kind: Kind
    name: str
    labels: Labels
    help: str
    values: dict[Labels, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        ALL.append(self)

    def add(self, *labels: str, count: int = 1) -> None:
        self.values[labels] = self.values.get(labels, 0) + count

    def expect(self, *labels: str) -> None:
        """Starts a counter at 0. Prometheus sees no increase in a series that begins at 1."""
        self.add(*labels, count=0)

    def set(self, value: float, *labels: str) -> None:
        self.values[labels] = value

    def replace(self, values: Mapping[Labels, float]) -> None:
        """All of its series at once, so that no scrape finds some missing."""
        self.values = dict(values)


# Every process.
BUILD = Metric("gauge", "fallow_build_info", ("version",), "Always 1.")
ROLES = Metric("gauge", "fallow_role_info", ("role",), "1 for each role that the process runs.")
READY = Metric("gauge", "fallow_ready", ("check",), "Each readiness check: 1 if it passes, else 0.")
HEARTBEAT = Metric("age", "fallow_heartbeat_age_seconds", (), "Since the event loop last ran a timer.")
DEAD_LETTERS = Metric(
    "counter", "fallow_dead_letters_total", ("source",), "Unusable input, by the role that met it."
)

# The connectors.
CONNECTOR_LAG = Metric(
    "age", "fallow_connector_lag_seconds", ("topic",), "The age of the last watermark that was written."
)
SCRAPES = Metric(
    "counter", "fallow_scrapes_total", ("source",), "Scrapes of an exporter, or pages read from Prometheus."
)
SCRAPE_FAILURES = Metric(
    "counter", "fallow_scrape_failures_total", ("source", "cause"), "Those that failed, whole or in part."
)
EXPORTERS = Metric("gauge", "fallow_exporters", ("state",), "Exporters, by how their last scrape went.")

# Each worker, for the partitions that it has.
STAGE_LAG = Metric(
    "age", "fallow_stage_lag_seconds", ("stage", "partition"), "Since the end of the last folded minute."
)
WATERMARK_AGE = Metric(
    "age",
    "fallow_watermark_age_seconds",
    ("stage", "topic", "partition"),
    "The age of the last watermark that a stage has read from an input.",
)

# The one worker that has the fleet's partition.
_PLACE = ("state", "gpu_model", "node_pool")
CARDS = Metric("gauge", "fallow_cards", _PLACE, "Physical cards.")
COST = Metric("gauge", "fallow_cost_per_hour", (*_PLACE, "currency"), "What the priced cards cost.")
UNPRICED = Metric("gauge", "fallow_unpriced_cards", (), "Cards that no price covers.")
FINDINGS = Metric("gauge", "fallow_open_findings", ("finding", "standby"), "Pods with an open finding.")
STRANDED_JOBS = Metric(
    "gauge", "fallow_stranded_jobs", ("kind", "cause"), "Jobs that cannot start though enough GPUs are free."
)
FRAGMENTATION = Metric(
    "gauge",
    "fallow_expected_fragmentation_ratio",
    (),
    "The share of all cards that is free, but that the next pod will probably be unable to use.",
)
CONSOLIDATION = Metric(
    "gauge", "fallow_consolidation_nodes", ("verdict",), "GPU nodes that could go, or are kept from it."
)
CONSOLIDATION_SAVING = Metric(
    "gauge", "fallow_consolidation_saving_per_hour", ("verdict", "currency"), "What their going would save."
)
ADVICE = Metric("gauge", "fallow_advice_items", ("kind",), "Open items of advice.")
ADVICE_WORTH = Metric(
    "gauge", "fallow_advice_freed_per_month", ("kind", "currency"), "The price of the cards that they free."
)
ADVICE_SAVING = Metric(
    "gauge", "fallow_advice_saving_per_month", ("currency",), "What they would take off the bill now."
)
FLEET = (
    *(CARDS, COST, UNPRICED, FINDINGS, STRANDED_JOBS, FRAGMENTATION),
    *(CONSOLIDATION, CONSOLIDATION_SAVING, ADVICE, ADVICE_WORTH, ADVICE_SAVING),
)

# The sinks. Each keeps its next offset in `READ_OFFSETS`, by its role and the topic's whole name.
READ_OFFSETS: dict[tuple[str, str], int] = {}
SINK_LAG = Metric("gauge", "fallow_sink_lag_messages", ("sink", "topic"), "Messages not yet read.")

BOOKED_UNTIL = Metric(
    "gauge", "fallow_ledger_booked_until_timestamp_seconds", (), "The end of the last whole hour booked."
)
OUTBOX = Metric(
    "gauge", "fallow_ledger_outbox_messages", (), "Corrections and closes that are not yet on the topic."
)
TEAM_SPEND = Metric(
    "gauge", "fallow_team_month_spend", ("team", "currency"), "The billing month's cost so far, by team."
)
BUDGET_SPENT = Metric(
    "gauge", "fallow_budget_spent_ratio", ("budget",), "The month's spend, over its budget."
)
BUDGET_FORECAST = Metric(
    "gauge", "fallow_budget_forecast_ratio", ("budget",), "The month's forecast, over its budget."
)
DATABASE_ERRORS = Metric(
    "counter", "fallow_ledger_database_errors_total", (), "Times that the database was down, busy or full."
)

ACTIONS = Metric(
    "counter", "fallow_reaper_actions_total", ("action", "outcome"), "Actions taken, and actions undone."
)
REFUSALS = Metric("counter", "fallow_reaper_refusals_total", ("reason",), "Refusals told as events.")
DEMAND_OUTCOMES = Metric(
    "counter",
    "fallow_reaper_demand_outcomes_total",
    ("outcome", "reason"),
    "Reclaims on demand, by whether the job then started.",
)
PAUSED = Metric("gauge", "fallow_reaper_paused", (), "1 while it is paused, for whatever reason.")
BREAKER = Metric("gauge", "fallow_reaper_breaker_tripped", (), "1 while it is the breaker that pauses it.")

DELIVERIES = Metric("counter", "fallow_chat_deliveries_total", ("service",), "Messages posted.")
CHAT_FAILURES = Metric("counter", "fallow_chat_failures_total", ("service",), "Requests that failed.")
BUTTONS_UP = Metric("gauge", "fallow_chat_buttons_up", (), "1 while Slack can send button presses.")
