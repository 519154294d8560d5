"""Keeps a worker's gauges in step with the stages that it has."""

import asyncio
import logging
import time
from collections.abc import Collection

from common import metrics
from common.bus import Bus
from common.times import MINUTE_MS
from connectors.clock import now_ms
from fallow.monitoring.gauges import Gauges, card_gauges, consolidation_gauges, fleet_gauges
from schemas.settings.config import Settings
from streams.folds.consolidation.fold import ConsolidationFold
from streams.folds.fleet.fold import FleetFold
from streams.runtime.stage import Stage

log = logging.getLogger(__name__)

_LAGS_EVERY_SECONDS = 1
_COUNT_EVERY_SECONDS = 1  # at most
_STALE_AFTER_MS = 10 * MINUTE_MS


class WorkerGauges:
    def __init__(self, settings: Settings, bus: Bus) -> None:
        self._bus = bus
        dcgm = settings.dcgm
        usual_lag_ms = dcgm.interval.ms + (dcgm.prometheus.delay.ms if dcgm.prometheus else 0)
        self._max_lag_ms = usual_lag_ms + _STALE_AFTER_MS
        self.stages: set[Stage] = set()
        self._shown_at = 0.0
        self._is_shown = asyncio.Event()
        self._started_ms = now_ms()
        self._counts: dict[Stage, tuple[int, Gauges]] = {}  # each with how far the stage had folded

    def show(self, stages: Collection[Stage]) -> None:
        """The runner calls this between its turns. A stage that has gone takes its series with it at once."""
        if self.stages != set(stages) or time.monotonic() - self._shown_at >= _LAGS_EVERY_SECONDS:
            self.stages, self._shown_at = set(stages), time.monotonic()
            self._publish()
        self._is_shown.set()

    async def run(self) -> None:
        while True:
            await self._is_shown.wait()
            self._is_shown.clear()
            await self.count()
            await asyncio.sleep(_COUNT_EVERY_SECONDS)

    async def count(self) -> None:
        """Only for stages that have moved, since it walks the whole fleet."""
        for stage in list(filter(self._is_current, self.stages)):
            folded_ms = stage.folded_until_ms
            is_counted = stage in self._counts and self._counts[stage][0] == folded_ms
            if not (is_counted or stage.is_in_thread):
                try:
                    gauges = await self._gauges(stage)
                except Exception:  # accounting matters more than its gauges
                    log.exception("the fleet could not be counted")
                    gauges = {}
                self._counts[stage] = folded_ms, gauges
        self._publish()

    def _is_current(self, stage: Stage) -> bool:
        """Prometheus dates a gauge by its scrape. A stalled stage knows only the past."""
        return stage in self.stages and now_ms() - stage.folded_until_ms <= self._max_lag_ms

    async def _gauges(self, stage: Stage) -> Gauges:
        """A fold with no rules has been told nothing yet, which is not the same as nothing being there."""
        fold, minute_ms = stage.fold, stage.folded_until_ms - MINUTE_MS
        if isinstance(fold, FleetFold) and fold.cluster.rules:
            return fleet_gauges(fold) | await card_gauges(self._bus, stage.topics, fold, minute_ms)
        if isinstance(fold, ConsolidationFold) and fold.cluster.rules:
            return consolidation_gauges(fold)
        return {}

    def _publish(self) -> None:
        lags: dict[metrics.Labels, float] = {}
        watermarks: dict[metrics.Labels, float] = {}
        for stage in self.stages:
            name, partition = stage.checkpoint_topic.rpartition(".")[2], str(stage.partition)
            # A time of 0 means that nothing has come yet, which has been so at least since the start.
            lags[name, partition] = stage.folded_until_ms or self._started_ms
            for topic, inbox in stage.inboxes.items():
                watermarks[name, stage.topics.short_name(topic), partition] = (
                    inbox.watermark_ms or self._started_ms
                )
        metrics.STAGE_LAG.replace(lags)
        metrics.WATERMARK_AGE.replace(watermarks)

        self._counts = {stage: count for stage, count in self._counts.items() if self._is_current(stage)}
        gauges = {metric: values for _, each in self._counts.values() for metric, values in each.items()}
        for metric in metrics.FLEET:
            metric.replace(gauges.get(metric, {}))
