"""The series of kube-state-metrics, from which `fallow audit` and `backtest` learn who held which GPU."""

import asyncio

from connectors.history.lacks import WITHOUT
from connectors.history.recording import NEEDED
from connectors.history.state import OF_A_TARGET
from fallow.doctor.checks import Check, ok
from fallow.doctor.store import Store, selector
from schemas.words import counted

NAME = "kube-state-metrics"


async def check_state_metrics(store: Store, match: dict[str, str]) -> list[Check]:
    """Only history needs it, so nothing here is a fault."""
    match = {key: text for key, text in match.items() if key not in OF_A_TARGET}
    needed = [*NEEDED, "kube_node_status_allocatable"]
    # These others are absent where a cluster has no such object.
    useful = [name for name in WITHOUT if name.startswith("kube_pod_")]
    names = [*needed, *useful, "kube_node_labels"]
    queries = (store.series(f"topk(1, {name}{selector(match)})") for name in names)
    found = dict(zip(names, await asyncio.gather(*queries), strict=True))
    if missing := [name for name in needed if not found[name]]:
        summary = f"There is no {', '.join(missing)}, so `fallow audit` and `backtest` cannot read history."
        remedy = "Have Prometheus scrape kube-state-metrics 2, as kube-prometheus-stack does, and keep these."
        return [Check(NAME, "warning", summary, remedy, subjects=missing)]
    checks = []
    if missing := [name for name in useful if not found[name]]:
        summary = " ".join(f"With no {name}, in history {WITHOUT[name]}." for name in missing)
        remedy = "Take them off its --metric-denylist, and out of Prometheus's metric_relabel_configs."
        checks.append(Check(NAME, "warning", summary, remedy, subjects=missing))
    if not any(key.startswith("label_") for series in found["kube_node_labels"] for key in series.metric):
        checks.append(
            Check(
                f"{NAME}.labels",
                "warning",
                "It gives no node labels, so in history prices, teams and sharing are not known from labels.",
                "In the Helm values of kube-state-metrics:",
                'metricLabelsAllowlist: ["nodes=[*]", "namespaces=[*]", "pods=[*]"]',
            )
        )
    return checks or [ok(NAME, f"The {counted(len(names), 'metric')} that history leans on most are there.")]
