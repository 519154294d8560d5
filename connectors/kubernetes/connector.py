"""Writes the lifecycle topic from a live cluster.

It keeps no state of its own. At each start it sends everything that exists and then `Relisted`, and
the node fold, which does have state, closes whatever was not sent again.
"""

import logging

from connectors.clock import next_tick_ms, now_ms, sleep_until
from connectors.kubernetes.cluster import Cluster
from connectors.kubernetes.sighting import Sighting
from connectors.kubernetes.watcher import Watcher
from connectors.writer import Writer
from schemas.lifecycle import Relisted
from schemas.settings import Settings
from schemas.times import SECOND_MS, format_time

log = logging.getLogger(__name__)

WRITE_EVERY_MS = 5 * SECOND_MS


class LifecycleConnector:
    def __init__(self, settings: Settings, watcher: Watcher, writer: Writer) -> None:
        self._settings = settings
        self._watcher = watcher
        self._writer = writer
        self._cluster = Cluster(settings)
        self._sightings: list[Sighting] = []
        watcher.listeners.append(lambda sighting, _: self._sightings.append(sighting))

    async def run(self) -> None:
        await self._watcher.until_listed()
        listed_ms = now_ms()
        resumed_ms = await self._writer.resume(listed_ms)
        log.info("accounting from %s", format_time(resumed_ms))
        # A time of 0 is moved up by the writer to where each partition left off.
        self._cluster.add(self._settings.rules(0, provisional=True))
        self._join()
        self._cluster.add(Relisted(time_ms=0, noticed_ms=listed_ms))
        while True:
            # With a watch down, anything may have happened. No promise is made until it is back.
            if self._watcher.is_healthy():
                self._join()
                await self._writer.write(self._cluster.drain(), now_ms())
            await sleep_until(next_tick_ms(WRITE_EVERY_MS))

    def _join(self) -> None:
        sightings, self._sightings = self._sightings, []
        for sighting in self._cluster.in_order(sightings):
            self._cluster.see(sighting)
