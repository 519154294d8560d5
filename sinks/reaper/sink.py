"""Runs the reaper role."""

import asyncio
import logging

from common import liveness, metrics, readiness
from common.bus import Bus
from common.errors import FallowError
from connectors.bus.clock_check import keeping_time
from connectors.kubernetes.api.client import connect
from schemas.settings.config import Settings
from sinks.reaper.gates import warns_by_event
from sinks.reaper.lease import Lease, Replaced
from sinks.reaper.reaper import Reaper

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_RESTART_SECONDS = 30
_LONGEST_ANSWER_SECONDS = 90  # of the API server


async def run_reaper(settings: Settings, bus: Bus) -> None:
    if not (own := settings.reaper).is_switched_on:
        log.info("the reaper is in a dry run, until reaper.namespaces or reaper.namespace_selector is set")
    elif settings.chat or warns_by_event(settings):
        selected = ["what reaper.namespace_selector matches"] if own.namespace_selector else []
        log.info("the reaper acts in %s", ", ".join(own.namespaces + selected))
    else:
        log.warning("nobody can be warned, so the reaper will not act. Set chat, or reaper.warn_by_event.")
    async with connect(settings.kubernetes) as api, keeping_time(api) as clock:
        lease = lost = None
        while True:
            try:
                if lost:
                    await _stand_by(lost)
                    lease = lost = None
                await clock.check()  # which waits for the API server
                with liveness.watched("reaper", pause_seconds=_LONGEST_ANSWER_SECONDS):
                    if settings.kafka.brokers and not lease:
                        lease = await Lease.claim(bus, settings.topics().reaper)
                    # A new one finds out what the last left half done.
                    reaper = Reaper(settings, bus, api, lease=lease)
                    await reaper.start()
                    while True:
                        await clock.check()  # by one that is behind, old samples would pass for fresh
                        await reaper.turn()
                        readiness.confirm("reaper")
                        liveness.beat()
                        await asyncio.sleep(_POLL_SECONDS)
            except Replaced as replaced:
                lost = replaced.lease
            except FallowError:
                raise
            except Exception:  # the ledger may share this process
                log.exception("the reaper starts again in %d s", _RESTART_SECONDS)
                readiness.fail("reaper", "starting again after an error, which is in the log")
                await asyncio.sleep(_RESTART_SECONDS)


async def _stand_by(lease: Lease) -> None:
    """If it ended, it would be started again and take over in turn."""
    log.warning("a later reaper has taken over, and this one stands by. Outside an update, stop one of them.")
    _withdraw_gauges()
    with liveness.watched("reaper"):
        while not await lease.has_fallen_vacant():
            readiness.confirm("reaper")
            liveness.beat()
            await asyncio.sleep(_POLL_SECONDS)
    log.warning("the reaper that took over has fallen silent, so this one takes its place")


def _withdraw_gauges() -> None:
    """It reads no more, so they would keep alerts firing."""
    for key in [key for key in metrics.READ_OFFSETS if key[0] == "reaper"]:
        del metrics.READ_OFFSETS[key]
    metrics.SINK_LAG.replace({key: lag for key, lag in metrics.SINK_LAG.values.items() if key[0] != "reaper"})
    metrics.PAUSED.replace({})
    metrics.BREAKER.replace({})
