"""Runs the reaper role."""

import asyncio
import logging

from connectors.kubernetes.client import connect
from schemas.bus import Bus
from schemas.settings import Settings
from sinks.reaper.gates import warns_by_event
from sinks.reaper.reaper import Reaper

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


async def run_reaper(settings: Settings, bus: Bus) -> None:
    if not (namespaces := settings.reaper.namespaces):
        log.info("the reaper is in a dry run, until reaper.namespaces names a namespace")
    elif settings.chat or warns_by_event(settings):
        log.info("the reaper acts in %s", ", ".join(namespaces))
    else:
        log.warning("nobody can be warned, so the reaper will not act. Set chat, or reaper.warn_by_event.")
    async with connect(settings.kubernetes) as api:
        reaper = Reaper(settings, bus, api)
        await reaper.start()
        while True:
            await reaper.turn()
            await asyncio.sleep(_POLL_SECONDS)
