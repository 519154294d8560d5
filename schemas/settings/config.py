"""The config file, as types. docs/configuration.md is generated from the docstrings of their fields."""

import re
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, field

from common.times import DAY_MS, MINUTE_MS, SECOND_MS, Duration
from schemas.records.lifecycle import Rules
from schemas.records.objects import FleetRules
from schemas.records.prices import Currency, PriceRule
from schemas.records.protections import Caps, Protection
from schemas.records.quantities import Quantities, to_resources
from schemas.records.scheduling import (
    GPU,
    HOSTNAME,
    LEVEL_PRESETS,
    Needs,
    PodSet,
    Toleration,
    is_gpu,
    selector_of,
)
from schemas.settings.budgets import MOST_BUDGETS, Budget
from schemas.settings.chat import ChatSettings
from schemas.settings.dashboard import DashboardSettings
from schemas.settings.exchange import ExchangeRate, check_rate
from schemas.settings.ledger import Assignment, LedgerSettings
from schemas.settings.owner_kinds import BUILT_IN, OwnerKind
from schemas.settings.policies import Policy, Rule
from schemas.settings.reaper import ReaperSettings
from schemas.settings.sections import Name, Section, check_url, split_address
from schemas.topics import Topics

DEFAULT_LISTEN = "127.0.0.1:8471"


class MonitoringSettings(Section):
    enabled: bool = True
    """Whether `fallow run` serves `/metrics`, `/healthz` and `/readyz`."""
    listen: str | None = None  # None is DEFAULT_LISTEN, which may be taken without harm
    """Where. Port 0 is any free one. `--monitoring` sets it too. By default, `127.0.0.1:8471`."""
    max_stall: Duration = Duration(5 * MINUTE_MS)
    """How long the event loop may be blocked, or a role make no progress, before `/healthz` fails."""

    def __post_init__(self) -> None:
        self.address()
        self._check_range("max_stall", "10s", "1h")

    def address(self) -> tuple[str, int]:
        return split_address(self.listen or DEFAULT_LISTEN, example=DEFAULT_LISTEN)


class KubernetesSettings(Section):
    kubeconfig: str | None = None
    """Credentials. By default, `$KUBECONFIG`, the pod's account, `~/.kube/config`."""
    context: str | None = None
    """A context of that file. By default, the current one."""
    gpu_resources: list[Annotated[str, Meta(pattern=r"^[\w.-]+/[\w.+-]+\Z")]] = field(default_factory=list)
    """Further [resources that hold cards](fleets.md#resources), such as `example.com/card`."""


class PrometheusSettings(Section):
    url: str
    """Read from this server and scrape nothing."""
    headers: dict[str, str] = field(default_factory=dict)
    """Sent with each query."""
    token_file: str | None = None
    """A bearer token, read for each query."""
    ca_file: str | None = None
    """Certificates to trust. By default, the system's."""
    match: dict[Annotated[str, Meta(pattern=r"^[A-Za-z_]\w*\Z")], str] = field(default_factory=dict)
    """Labels that select this cluster's series."""
    metrics: list[str] = field(default_factory=list)
    """Ask for these names one by one. By default, all known."""
    delay: Duration = Duration(30 * SECOND_MS)
    """How long a sample may take to be stored."""
    max_backfill: Duration = Duration(7 * DAY_MS)
    """How far back to read after downtime."""

    def __post_init__(self) -> None:
        check_url("url", self.url)
        self._check_range("delay", "0s", "1h")


class DcgmSettings(Section):
    urls: list[str] = field(default_factory=list)
    """Exporters to scrape. By default, discovered."""
    namespace: str | None = None
    """Where to discover exporter pods. By default, all."""
    ca_file: str | None = None
    """The CA of exporters' certificates. With it, discovered pods are asked only over TLS."""
    prometheus: PrometheusSettings | None = None
    interval: Duration = Duration(30 * SECOND_MS)
    """Between scrapes, or queries."""
    gpu_util_full_scale: Annotated[float, Meta(gt=0, le=100)] = 100
    """Set to `1` if a collector rescales GPU utilisation to 0..1."""

    def __post_init__(self) -> None:
        if self.urls and self.prometheus:
            raise ValueError("give urls or prometheus, not both")
        for url in self.urls:
            check_url("each of urls", url)
        self._check_range("interval", "1s", "10m")


class KarpenterSettings(Section):
    """Present only where Karpenter's log is wanted."""

    namespace: str = "kube-system"
    """Where Karpenter runs. With no `karpenter` section, its log is not read."""
    selector: str = "app.kubernetes.io/name=karpenter"
    """Its pods."""
    container: str = "controller"
    """Their container."""
    file: str | None = None
    """Follow this file instead, or `-` for standard input."""


class SaslSettings(Section):
    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
    """`PLAIN`, `SCRAM-SHA-256`, `SCRAM-SHA-512` or `OAUTHBEARER`."""
    username: str | None = None
    """For PLAIN and SCRAM."""
    password: str | None = None
    """For PLAIN and SCRAM."""
    token_file: str | None = None
    """For OAUTHBEARER: a token that something else keeps fresh."""
    msk_region: str | None = None
    """For OAUTHBEARER: sign tokens for MSK IAM. Needs `pip install '.[msk]'`."""

    def __post_init__(self) -> None:
        if self.mechanism != "OAUTHBEARER" and not (self.username and self.password):
            raise ValueError(f"{self.mechanism} needs username and password")
        if self.mechanism == "OAUTHBEARER" and bool(self.token_file) == bool(self.msk_region):
            raise ValueError("OAUTHBEARER needs exactly one of token_file and msk_region")


class KafkaSettings(Section):
    brokers: str | None = None
    """`HOST:PORT`, with commas between several. `--kafka` sets it too."""
    prefix: Name | None = None
    """Starts every topic's name. By default, `fallow.<cluster>`."""
    partitions: Annotated[int, Meta(ge=1, le=1024)] = 8
    """Of the input topics, and so the most workers that help. It cannot change later."""
    replication: Annotated[int, Meta(ge=1, le=32)] | None = None
    """If set, existing topics must have at least this. By default, 3, or as many brokers as there are."""
    retention: Duration = Duration(7 * DAY_MS)
    """Of the input topics, and so the longest that a role may be down."""
    create_topics: bool = True
    """With `false`, missing topics are an error."""
    checkpoint_every: Duration = Duration(MINUTE_MS)
    """Shorter means less to redo after a crash. A node fold also waits for 5 more minutes of input."""
    session_timeout: Duration = Duration(6 * SECOND_MS)
    """Before a dead worker's partitions move. Brokers usually allow no less than 6s."""
    timeout: Duration = Duration(15 * SECOND_MS)
    """Before a connection that does not answer is given up. A command tries for three times as long."""
    tls: bool = False
    """Connect with TLS."""
    ca_file: str | None = None
    """Certificates to trust. By default, the system's."""
    cert_file: str | None = None
    """A client certificate."""
    key_file: str | None = None
    """Its key."""
    sasl: SaslSettings | None = None

    def __post_init__(self) -> None:
        if (self.ca_file or self.cert_file) and not self.tls:
            raise ValueError("ca_file and cert_file need tls: true")
        self._check_range("retention", "2h", "3650d")
        self._check_range("checkpoint_every", "0s", "1h")
        self._check_range("session_timeout", "1s", "1m")
        self._check_range("timeout", "1s", "1m")


class Shape(Section):
    """A job that nobody has submitted, but that the cluster should be able to start."""

    name: Name
    gpus: Annotated[int, Meta(ge=1, le=1_000_000)]
    pods: Annotated[int, Meta(ge=1, le=1_000_000)] = 1
    resource: str = GPU
    within: str = ""
    requests: Quantities = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Toleration] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not is_gpu(self.resource):
            raise ValueError(f"resource must be a GPU resource such as {GPU} or nvidia.com/mig-1g.10gb")
        to_resources(self.requests)

    def pod_set(self) -> PodSet:
        requests = to_resources(self.requests) | {self.resource: self.gpus, "pods": 1}
        # Most clusters give any pod that asks for a GPU this toleration.
        usual = [Toleration(key, "Exists") for key in dict.fromkeys([GPU, self.resource])]
        needs = Needs(
            requests={resource: amount for resource, amount in requests.items() if amount},
            selector=selector_of(self.node_selector),
            tolerations=(*usual, *self.tolerations),
        )
        return PodSet(self.name, self.pods, needs, required=self.within)


class SharedPool(Section):
    """Where `share` moves a workload."""

    node_selector: Annotated[dict[str, str], Meta(min_length=1)]
    """The nodes that `share` moves a workload to."""
    tolerations: list[Toleration] = field(default_factory=list)
    """For their taints."""


class Settings(Section):
    cluster: Name = "default"
    """The name in events, the ledger and topic names."""
    state_dir: str = "fallow-state"
    """Holds the ledger and, with no broker, the topics."""
    threshold_percent: Annotated[float, Meta(gt=0, le=100)] = 5
    """Activity at or above this is work."""
    window: Duration = Duration(10 * MINUTE_MS)
    """How long a finding must hold; whole minutes, up to `1d`."""
    max_sample_gap: Duration = Duration(2 * MINUTE_MS)
    """How long a value stands with no newer one; up to `1h`."""
    team_labels: list[str] = field(default_factory=lambda: ["team"])
    """Labels that name the team, on the pod or else its namespace."""
    cost_centre_labels: list[str] = field(default_factory=lambda: ["cost-centre", "cost-center"])
    """Likewise for the cost centre."""
    workload_labels: list[str] = field(default_factory=lambda: ["fallow/workload"])
    """Likewise for the workload, in place of the pod's top owner."""
    attribution: list[Assignment] = field(default_factory=list)
    """[Who is charged](ledger.md#who-is-charged) where no label says."""
    currency: Currency = "USD"
    """The currency that the cluster books in."""
    exchange_rates: dict[Currency, ExchangeRate] = field(default_factory=dict)
    """For prices and bills in other currencies, such as `{EUR: 1.08}` or `{EUR: {2026-09-01: 1.08}}`."""
    prices: list[PriceRule] = field(default_factory=list)
    """[Price rules](prices.md)."""
    rate_cards: list[str] = field(default_factory=list)
    """CSV or xlsx [files of prices](prices.md), tried after those rules."""
    budgets: Annotated[list[Budget], Meta(max_length=MOST_BUDGETS)] = field(default_factory=list)
    """Monthly [budgets](budgets.md)."""
    policies: list[Policy] = field(default_factory=list)
    """[Reclaim rules](reclaim.md#a-rule)."""
    max_snooze: Duration | None = None
    """The [cap](reclaim.md#caps) on how long snoozes keep a workload that stays idle; `1m` to `365d`."""
    max_exemption: Duration | None = None
    """The same for exemptions."""
    uncapped_namespaces: list[str] = field(default_factory=list)
    """Where neither cap holds, with wildcards."""
    shared_pool: SharedPool | None = None
    system_namespaces: list[str] = field(
        default_factory=lambda: ["kube-*", "*-system", "gpu-operator", "karpenter", "nvidia-*", "openshift-*"]
    )
    """Where nothing is ever planned."""
    owner_kinds: list[OwnerKind] = field(default_factory=list)
    """Further [kinds of owner](owners.md) to act on."""
    disposable_volumes: list[str] = field(default_factory=list)
    """Further names, with wildcards, of [temporary volumes](reclaim.md#temporary-volumes) that hold nothing
    of value."""
    topology: Literal["eks", "gke", "nvlink"] | Annotated[list[str], Meta(max_length=16)] = field(
        default_factory=list
    )
    """The fabric's [levels](stranded.md#where-a-job-fits): `eks`, `gke`, `nvlink`, or node labels, widest
    first."""
    advice_period: Duration = Duration(7 * DAY_MS)
    """How far back a running Fallow's [advice](advice.md) looks; `1d` to `31d`."""
    shapes: list[Shape] = field(default_factory=list)
    """[Jobs](stranded.md#which-jobs-wait) that the cluster should always be able to start."""
    fabric_file: str | None = None
    """Imported [fabric tests](fabric.md). The `kubernetes` role notices when it changes. By default,
    `<state_dir>/fabric.json`."""
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)
    dcgm: DcgmSettings = field(default_factory=DcgmSettings)
    karpenter: KarpenterSettings | None = None
    reaper: ReaperSettings = field(default_factory=ReaperSettings)
    chat: ChatSettings | None = None
    dashboard: DashboardSettings = field(default_factory=DashboardSettings)
    monitoring: MonitoringSettings = field(default_factory=MonitoringSettings)
    kafka: KafkaSettings = field(default_factory=KafkaSettings)
    ledger: LedgerSettings = field(default_factory=LedgerSettings)

    def __post_init__(self) -> None:
        self._check_whole_minutes("window", "1d")
        self._check_range("advice_period", "1d", "31d")
        self._check_range("max_sample_gap", "1s", "1h")
        for key in ("max_snooze", "max_exemption"):
            if getattr(self, key):
                self._check_range(key, "1m", "365d")
        for name in self.uncapped_namespaces:
            if not re.fullmatch(r"[a-z0-9*?!\[\]-]+", name):  # the cap would hold where it was not meant to
                raise ValueError(f"uncapped_namespaces has {name!r}, which can match no namespace")
        percents = self.threshold_percent, *(each.threshold_percent for each in self.policies)
        if any(each and not each / 100 for each in percents):
            raise ValueError("threshold_percent is too small to tell from 0")
        if len({shape.name for shape in self.shapes}) < len(self.shapes):
            raise ValueError("each of shapes needs a name of its own")
        if len(set(self.levels())) < len(self.levels()) or HOSTNAME in self.levels()[:-1]:
            raise ValueError(f"topology must list each label once, widest first, and {HOSTNAME} only last")
        for currency, rate in self.exchange_rates.items():
            check_rate(currency, rate, self.currency)
        names = [budget.name for budget in self.budgets]
        for index, budget in enumerate(self.budgets):
            if budget.name in names[:index]:
                raise ValueError(f"budgets[{index}] is a second budget for {budget.name}")
            if self.chat:
                self.chat.check_channel(f"budgets[{index}].channel", budget.channel)
        for index, policy in enumerate(self.policies):
            if policy.share_after and not self.shared_pool:
                raise ValueError(f"policies[{index}] has share_after, which needs shared_pool")
            if (policy.threshold_percent or 0) > self.threshold_percent:
                raise ValueError(
                    f"policies[{index}].threshold_percent may not be above the cluster's, "
                    "or a pod that the ledger calls busy could be reclaimed"
                )

    def exchange_rate(self, currency: str) -> ExchangeRate:
        if currency not in (self.currency, *self.exchange_rates):
            raise ValueError(
                f"the price is in {currency}, but this cluster books in {self.currency}. "
                f"Set `currency: {currency}`, or `exchange_rates: {{{currency}: RATE}}` "
                f"with what 1 {currency} is worth in {self.currency}"
            )
        return self.exchange_rates.get(currency, Decimal(1))

    def reclaim_rules(self) -> list[Rule]:
        return [
            each.rule(index, self.threshold_percent, self.window) for index, each in enumerate(self.policies)
        ]

    def caps(self) -> Caps:
        lengths: dict[Protection, Duration | None] = {
            "exemption": self.max_exemption,
            "snooze": self.max_snooze,
        }
        return Caps(
            {kind: each.ms for kind, each in lengths.items() if each}, tuple(self.uncapped_namespaces)
        )

    def kinds(self) -> dict[str, OwnerKind]:
        return {each.kind: each for each in (*BUILT_IN, *self.owner_kinds)}

    def levels(self) -> tuple[str, ...]:
        return LEVEL_PRESETS[self.topology] if isinstance(self.topology, str) else tuple(self.topology)

    def fabric_path(self) -> str:
        return self.fabric_file or f"{self.state_dir}/fabric.json"

    def notices(self) -> list[str]:
        """What is allowed, but probably not what its author expects."""
        notices = []
        if self.dcgm.interval.ms > self.max_sample_gap.ms and not self.dcgm.prometheus:
            notices.append("dcgm.interval is longer than max_sample_gap, so no window can be fully measured.")
        return notices

    def topics(self) -> Topics:
        # With no broker there is one worker, so more partitions would buy nothing.
        partitions = self.kafka.partitions if self.kafka.brokers else 1
        return Topics(self.kafka.prefix or f"fallow.{self.cluster}", partitions)

    def rules(self, time_ms: int, *, live_from_ms: int | None = None, usage: bool = False) -> Rules:
        """In a replay there are no provisional statements, and the policies have always been in force."""
        return Rules(
            time_ms=time_ms,
            cluster=self.cluster,
            threshold=self.threshold_percent / 100,
            window_minutes=self.window.ms // MINUTE_MS,
            max_sample_gap_ms=self.max_sample_gap.ms,
            provisional_minutes=self.ledger.provisional_every.ms // MINUTE_MS if live_from_ms else 0,
            policies=tuple(rule.id for rule in self.reclaim_rules()),
            policies_from_ms=live_from_ms or 0,
            usage=usage,
        )

    def fleet_rules(self, time_ms: int) -> FleetRules:
        shapes = tuple(shape.pod_set() for shape in self.shapes)
        return FleetRules(
            time_ms=time_ms,
            cluster=self.cluster,
            levels=self.levels(),
            shapes=shapes,
            acting_in=tuple(self.reaper.namespaces),
            savings_horizon_ms=self.ledger.savings_horizon.ms,
            advice_period_ms=self.advice_period.ms,
            owner_kinds=tuple(self.owner_kinds),
            caps=self.caps(),
        )
