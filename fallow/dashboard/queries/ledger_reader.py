"""Reads the ledger in threads, and keeps each month's figures, so that no request waits for the database."""

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any, NamedTuple

from common.billing import Month
from common.errors import FallowError
from fallow.dashboard.attention import Attention
from fallow.dashboard.queries.costs import month_fields
from fallow.dashboard.responses.costs import ExportFormat
from fallow.storage import ledger_location
from schemas.settings.config import Settings
from sinks.ledger.budgets.standings import read_standings
from sinks.ledger.exports.export import export
from sinks.ledger.exports.formats import FileFormat
from sinks.ledger.selection import Selection
from sinks.ledger.store import Ledger
from sinks.view.books import Contents, read_contents, read_month

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_REST_FACTOR = 10  # it rests for this many times as long as it has read
_OLD_MONTH_SECONDS = 3600  # months before the last two seldom change, and are read no more often than this
_MOST_EXPORTS = 4  # that wait, are being written or are being sent. Each may take gigabytes of disk.
_FAULT = "the ledger could not be read; the log says why."
STILL_READING = "the ledger is still being read. Try again in a moment."


class BusyError(FallowError):
    pass


class _Month(NamedTuple):
    contents: Contents  # of the ledger, just before it was read
    fields: dict[str, Any]
    read_at: float


class LedgerReader:
    def __init__(self, settings: Settings) -> None:
        self.contents = Contents([], 0, ())
        self.problem: str | None = STILL_READING  # why its newest figures are not known
        self._settings = settings
        self._months: dict[Month, _Month] = {}
        self._reading, self._exporting = asyncio.Lock(), asyncio.Lock()
        self._exports = asyncio.Semaphore(_MOST_EXPORTS)

    async def run(self, attention: Attention) -> None:
        while True:
            began = time.monotonic()
            await self.catch_up()
            await asyncio.sleep(max(_POLL_SECONDS, min(60, _REST_FACTOR * (time.monotonic() - began))))
            await attention.rest()

    async def catch_up(self) -> None:
        async with self._reading:
            try:
                await self._read()
            except FallowError as error:
                if str(error) != self.problem:
                    log.info("the dashboard has no new costs: %s", error)
                self.problem = str(error)
            except Exception:  # the other pages need no ledger, and must go on
                if self.problem != _FAULT:
                    log.exception("the dashboard has no new costs")
                self.problem = _FAULT

    def booked_until_ms(self) -> int:
        """Of the figures that are shown."""
        return max((each.contents.booked_until_ms for each in self._months.values()), default=0)

    def fields_of(self, month: Month) -> dict[str, Any]:
        """Empty if the ledger has nothing in that month, or it has not been read."""
        return self._months[month].fields if month in self._months else {}

    @asynccontextmanager
    async def exported(self, month: Month, wanted: ExportFormat) -> AsyncIterator[Path]:
        """One is written at a time, since each can take minutes of a core."""
        settings = self._settings
        ending = "focus.csv" if wanted == "focus" else wanted

        def write(path: Path) -> None:
            with closing(self._open()) as ledger:
                selection = Selection(month, clusters=(settings.cluster,))
                export(ledger, selection, path, FileFormat(wanted), settings.ledger.overhead)

        if self._exports.locked():
            raise BusyError(f"{_MOST_EXPORTS} exports are under way. Try again when one has finished.")
        async with self._exports:
            with tempfile.TemporaryDirectory(prefix="fallow-export-") as folder:
                path = Path(folder) / f"fallow-{settings.cluster}-{month}.{ending}"
                async with self._exporting:
                    await asyncio.to_thread(write, path)
                yield path

    async def _read(self) -> None:
        contents = await asyncio.to_thread(self._read_contents)
        for month in contents.months:
            if not self._is_current(month, contents):
                fields = await asyncio.to_thread(self._read_month, month)
                self._months[month] = _Month(contents, fields, time.monotonic())
            self.contents, self.problem = contents, None  # as soon as the newest month can be shown
        self.contents, self.problem = contents, None
        self._months = {month: self._months[month] for month in contents.months}

    def _is_current(self, month: Month, contents: Contents) -> bool:
        if (known := self._months.get(month)) is None:
            return False
        is_old = month not in contents.months[:2]
        return known.contents == contents or (
            is_old and time.monotonic() < known.read_at + _OLD_MONTH_SECONDS
        )

    def _read_contents(self) -> Contents:
        with closing(self._open()) as ledger, ledger.reading() as connection:
            return read_contents(connection, self._settings.cluster)

    def _read_month(self, month: Month) -> dict[str, Any]:
        cluster, overhead = self._settings.cluster, self._settings.ledger.overhead
        with closing(self._open()) as ledger, ledger.reading() as connection:
            books = read_month(connection, ledger.calendar, cluster, month, overhead)
            budgets, problems = read_standings(connection, ledger.calendar, self._settings, month)
        return month_fields(month, books) | {"budgets": budgets, "budget_problems": problems}

    def _open(self) -> Ledger:
        return Ledger(ledger_location(self._settings), self._settings.ledger.time_zone, create=False)
