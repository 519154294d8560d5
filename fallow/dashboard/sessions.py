"""The browsers' sign-ins that are open. They are kept on the control topic, for restarts and other copies."""

import asyncio
import logging

from common.bus import Bus
from connectors.bus.control_reader import ControlReader
from connectors.clock import now_ms
from schemas.records.control import SignedIn, SignedOut
from schemas.topics import Topics

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 10
_RETRY_SECONDS = 2


class Sessions:
    """While the topic does not answer, this copy goes on with what it knows, and keeps trying."""

    def __init__(self, bus: Bus, topics: Topics) -> None:
        self._bus, self._topics = bus, topics
        # The Kubernetes connector reads the same records, and writes their dead letters.
        self._control = ControlReader(bus, topics, lambda _: None)
        self._end_offset = 0
        self._until_ms: dict[str, int] = {}  # by session
        self._ended_ms: dict[str, int] = {}  # likewise, until when it would have lasted
        self._read: list[SignedIn] = []  # held back, as a sign-out may be yet to come
        self._unsent: list[SignedIn] = []
        self._lock = asyncio.Lock()
        self._begun = self._done = 0  # the numbers of the latest exchanges
        self._retrying: asyncio.Task[None] | None = None

    def is_open(self, session: str) -> bool:
        return session not in self._ended_ms and now_ms() < self._until_ms.get(session, 0)

    async def record(self, record: SignedIn) -> None:
        """It holds here at once."""
        self._take(record)
        self._unsent.append(record)
        await self.catch_up()

    async def catch_up(self) -> bool:
        """Returns whether it is level with the topic."""
        if self._retrying:
            return False
        try:
            await self._exchange()
        except Exception as error:
            log.warning("sign-ins and sign-outs are not shared until the control topic answers: %r", error)
            self._retrying = self._retrying or asyncio.create_task(self._retry())
            return False
        return True

    async def close(self) -> None:
        if self._retrying:
            self._retrying.cancel()
            await asyncio.wait([self._retrying])

    async def _retry(self) -> None:
        while self._retrying:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                await self._exchange()
            except Exception as error:
                log.debug("the control topic still does not answer: %r", error)
            else:
                self._retrying = None

    async def _exchange(self) -> None:
        """One serves all who asked before it began, so that a flood of made-up cookies makes no queue."""
        earlier = self._begun
        async with asyncio.timeout(_PATIENCE_SECONDS), self._lock:
            if self._done > earlier:
                return
            self._begun += 1
            await self._read_newer()
            while self._unsent:
                await self._bus.send([self._unsent[0].message(self._topics)])
                del self._unsent[0]
            self._done = self._begun

    async def _read_newer(self) -> None:
        """It asks first, since a fetch that finds nothing is slow."""
        if self._end_offset >= (end := await self._bus.end_offset(self._topics.control, 0)):
            return
        async for record in self._control.new_records():
            if isinstance(record, SignedIn):
                self._read.append(record)
        while self._read:
            self._take(self._read.pop())
        self._end_offset, time_ms = end, now_ms()
        self._until_ms = {session: ms for session, ms in self._until_ms.items() if ms > time_ms}
        self._ended_ms = {session: ms for session, ms in self._ended_ms.items() if ms > time_ms}

    def _take(self, record: SignedIn) -> None:
        (self._ended_ms if isinstance(record, SignedOut) else self._until_ms)[record.session] = (
            record.until_ms
        )
