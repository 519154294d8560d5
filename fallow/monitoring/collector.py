"""Hands the metrics to prometheus-client, at each scrape."""

from collections.abc import Iterator

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from connectors.clock import now_ms
from fallow.monitoring.health import Heartbeat, readiness_checks
from schemas import metrics
from schemas.times import SECOND_MS


class Collector:
    def __init__(self, cluster: str, heartbeat: Heartbeat) -> None:
        self._cluster = cluster
        self._heartbeat = heartbeat
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        troubles = readiness_checks(self._heartbeat)
        metrics.READY.replace({(check,): why is None for check, why in troubles.items()})
        # A worker that is cut off does not hear that the fleet's partition has gone to another.
        hidden = metrics.FLEET if troubles["loop"] or troubles.get("topics") else ()
        families = [family for each in metrics.ALL if each not in hidden and (family := _family(each))]
        for family in (*families, *self._process.collect()):
            family.samples = [
                sample._replace(labels={"cluster": self._cluster} | sample.labels)
                for sample in family.samples
            ]
            yield family


def _family(metric: metrics.Metric) -> Metric | None:
    kind = CounterMetricFamily if metric.kind == "counter" else GaugeMetricFamily
    family, time_ms = kind(metric.name, metric.help, labels=metric.labels), now_ms()
    for labels, value in sorted(metric.values.copy().items()):
        # A scraper's watermark is its next round, which is still to come.
        family.add_metric(labels, max(0, time_ms - value) / SECOND_MS if metric.kind == "age" else value)
    return family if family.samples else None
