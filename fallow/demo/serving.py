"""The dashboard of the simulated fleet, at the end of its day."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.progress import Progress

from common.bus import Bus
from fallow.config import load_settings
from fallow.dashboard.app import listening, make_app
from fallow.dashboard.model import Model
from fallow.demo.live import SERVED_FLEET, relayed_acted, write_live_topics
from fallow.demo.recording import write_demo
from fallow.offline.pipeline import Source, folded
from fallow.storage import ledger_location
from schemas.settings.config import Settings
from schemas.settings.dashboard import DashboardSettings
from schemas.settings.reaper import ReaperSettings
from sinks.ledger.sink import book_topic
from sinks.ledger.store import Ledger


class ServedDemo(NamedTuple):
    url: str
    settings: Settings
    bus: Bus
    model: Model


@asynccontextmanager
async def served_demo(
    dashboard: DashboardSettings | None = None, progress: Progress | None = None
) -> AsyncIterator[ServedDemo]:
    """By default on any free port of loopback, where everybody is an admin. Nothing outlasts the context."""
    dashboard = dashboard or DashboardSettings(listen="127.0.0.1:0", anonymous="admin", edit_policies=True)
    with tempfile.TemporaryDirectory(prefix="fallow-demo-") as scratch:
        folder, config = write_demo(Path(scratch), SERVED_FLEET)
        source = Source(folder, usage=True, relayed=relayed_acted())
        settings = replace(load_settings(config, {}), dashboard=dashboard)
        async with folded(source, settings, progress or Progress(disable=True)) as done:
            bus, settings = done.bus, done.settings
            await write_live_topics(bus, settings.topics())
            with closing(Ledger(ledger_location(settings))) as ledger:
                await book_topic(bus, settings.topics(), ledger)
            # The simulated reaper has acted, so the pages must not call it a dry run.
            settings = replace(settings, reaper=ReaperSettings(namespaces=["*"]))
            model = Model(settings, bus, simulated=True)
            await model.catch_up()
            async with listening(make_app(settings, bus, model)) as url:
                following = asyncio.create_task(model.run())
                try:
                    yield ServedDemo(url, settings, bus, model)
                finally:
                    following.cancel()
                    await asyncio.wait([following])
