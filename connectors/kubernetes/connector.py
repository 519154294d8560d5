"""Writes the lifecycle and objects topics from a live cluster.

It keeps no state of its own. At each start it sends everything that exists and then says so, and the
folds, which do have state, close whatever was not sent again.
"""

import asyncio
import logging
from pathlib import Path

from common import liveness, readiness
from common.bus import Bus
from common.errors import FallowError
from common.times import MINUTE_MS, SECOND_MS, format_time
from connectors.bus.control_reader import ControlReader, relayed
from connectors.bus.rule_edits import Keeper
from connectors.bus.writer import Writer
from connectors.clock import next_tick_ms, now_ms, sleep_until
from connectors.fabric.store import read_tests
from connectors.kubernetes.api.watcher import Watcher
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.records import Records
from connectors.prices import price_book
from schemas.records.lifecycle import Relisted
from schemas.records.objects import Fabric, Swept
from schemas.records.scheduling import FabricTest
from schemas.settings.config import Settings

log = logging.getLogger(__name__)

WRITE_EVERY_MS = 10 * SECOND_MS
_GAP_MS = 20 * SECOND_MS  # a longer silence is declared: a watch was down, or the process stood still
_LONGEST_HOLD_MS = 15 * MINUTE_MS
_MOST_HELD_OBSERVATIONS = 100_000


class KubernetesConnector:
    def __init__(self, settings: Settings, bus: Bus, watcher: Watcher, lifecycle: Writer) -> None:
        self._settings = settings
        self._bus = bus
        self._watcher = watcher
        topics = settings.topics()
        self._lifecycle = lifecycle
        self._objects = lifecycle.beside(topics.objects)
        # Where no log is followed, somebody must still say that no line will come.
        self._no_log = [lifecycle.beside(topics.karpenter)] if settings.karpenter is None else []
        self._control = ControlReader(bus, topics, lifecycle.reject)
        self._keeper = Keeper(settings)
        self._records = Records(settings)
        for note in price_book(settings).notes:
            log.warning("%s", note)
        self._observations: list[Observation] = []
        self._fabric: tuple[FabricTest, ...] | str | None = None  # the last tests sent, or the last error
        watcher.listeners.append(lambda observation, _: self._observations.append(observation))

    async def run(self) -> None:
        await self._watcher.until_listed()
        with liveness.watched("kubernetes", pause_seconds=WRITE_EVERY_MS / SECOND_MS):
            await self._keep_writing()

    async def _keep_writing(self) -> None:
        lists = self._watcher.lists_of_places()
        await self._start(watermark_ms := now_ms())
        while True:
            # With a watch down, anything may have happened. No promise is made until it is back.
            if self._watcher.is_healthy():
                silent_from_ms = self._watcher.take_silence_ms()
                await self._relay_control()
                self._join()
                if due := self._keeper.take_due(time_ms := now_ms()):
                    self._records.enforce(due.rules, time_ms, due.from_ms)
                self._read_fabric()
                earlier_ms, watermark_ms = watermark_ms, now_ms()
                earlier_lists, lists = lists, self._watcher.lists_of_places()
                if watermark_ms - earlier_ms > _GAP_MS or lists > earlier_lists or silent_from_ms:
                    self._lifecycle.declare_gap(watermark_ms, silent_from_ms)
                self._records.pass_to(watermark_ms)
                lifecycle, objects = self._records.drain()
                await asyncio.gather(  # so that they share their requests
                    self._lifecycle.write(lifecycle, watermark_ms),
                    self._objects.write(objects, watermark_ms),
                    *(writer.write([], watermark_ms) for writer in self._no_log),
                )
                readiness.confirm("kubernetes")
            else:
                readiness.fail("kubernetes", self._watcher.trouble())
                self._limit_backlog(now_ms() - watermark_ms)
            liveness.beat()
            await sleep_until(next_tick_ms(WRITE_EVERY_MS))

    async def _start(self, listed_ms: int) -> None:
        log.info("accounting from %s", format_time(await self._lifecycle.resume(listed_ms)))
        self._lifecycle.declare_gap(listed_ms)
        resumed_ms = await self._objects.resume(listed_ms)
        for writer in self._no_log:
            await writer.resume(listed_ms)
        await self._relay_control()  # first, or every pod would meet the config's rule on its way to the edit
        records, view = self._records, self._records.view
        # A time of 0 is moved up by the writer to where each partition left off.
        records.enforce(self._keeper.take_rules(), 0, listed_ms)
        view.add(self._settings.fleet_rules(0))
        self._join()
        records.add_to_lifecycle(Relisted(time_ms=0, noticed_ms=listed_ms))
        # A pod or node that went unseen counts until now, as in the ledger. A job strands nothing on a guess.
        view.add(Swept(time_ms=0, before_ms=resumed_ms, only_waiting=True))
        view.add(Swept(time_ms=listed_ms, before_ms=resumed_ms))

    def _limit_backlog(self, silence_ms: int) -> None:
        """While one watch is down, what the others see piles up. A new start lists it all instead."""
        if silence_ms > _LONGEST_HOLD_MS and len(self._observations) > _MOST_HELD_OBSERVATIONS:
            raise FallowError(
                f"{self._watcher.trouble()}, and over {_MOST_HELD_OBSERVATIONS:,} changes wait for that. "
                "The log above has the cause. Mend it, and start the role again."
            )

    def _join(self) -> None:
        observations, self._observations = self._observations, []
        for observation in self._records.cluster.in_order(observations):
            self._records.see(observation)

    async def _relay_control(self) -> None:
        has_news = False
        async for record in self._control.new_records():
            has_news = True
            self._keeper.see(record, now_ms())
            if stamped := relayed(record, now_ms()):
                self._records.view.add(stamped)
        # One that was replaced may have an older config, by which a new edit would lapse.
        if has_news and not self._objects.is_replaced:
            await self._objects.look_for_rivals()
        if not self._objects.is_replaced and (upkeep := self._keeper.upkeep(now_ms())):
            await self._bus.send([record.message(self._settings.topics()) for record in upkeep])

    def _read_fabric(self) -> None:
        earlier = self._fabric
        try:
            self._fabric = read_tests(Path(self._settings.fabric_path()))
        except FallowError as error:
            self._fabric = str(error)
            if self._fabric != earlier:
                log.warning("%s. The fabric tests from before stand.", error)
        else:
            if self._fabric != earlier:
                self._records.view.add(Fabric(time_ms=now_ms(), tests=self._fabric))
