"""The connection that every aiokafka client here uses, Faust's too. It is given up once it falls silent.

aiokafka leaves that to whoever awaits a request. One who asks for metadata, or is cancelled first, leaves
the connection in use for good.
"""

import asyncio
import logging
from collections.abc import MutableSequence
from contextvars import ContextVar
from typing import Any

from aiokafka import conn
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import KafkaConnectionError

log = logging.getLogger(__name__)

# A client's request timeout spans this many silences, so that a request outlives a connection or two.
TRIES = 3
# Looks are counted, not seconds, so that a blocked event loop does not pass for a silent broker.
_LOOKS = 5
_RETRY_SECONDS = 0.5

# Where to note why connections could not be made. aiokafka only logs that.
FAILURES: ContextVar[MutableSequence[Exception]] = ContextVar("failures")


class Connection(conn.AIOKafkaConnection):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._silence_seconds = kwargs["request_timeout_ms"] / 1000 / TRIES
        self._request_timeout = None
        self._next_look: asyncio.TimerHandle | None = None

    async def connect(self) -> Any:
        try:
            try:
                async with asyncio.timeout(self._silence_seconds):  # TLS and the sign-in included
                    return await super().connect()
            except TimeoutError:
                raise KafkaConnectionError(self._no_answer()) from None
        except Exception as error:
            FAILURES.get([]).append(error)
            raise

    def send(self, request: Any, expect_response: bool = True) -> Any:
        if self._writer and self._writer.is_closing():  # uvloop would raise an error that nobody expects
            self.close(conn.CloseReason.CONNECTION_BROKEN)
        answer = super().send(request, expect_response)
        if not self._next_look:
            self._look(None, 0)
        return answer

    def close(self, reason: Any = None, exc: Exception | None = None) -> Any:
        if self._next_look:
            self._next_look.cancel()
        if self._writer:
            self._writer.transport.abort()  # a graceful end of TLS waits for the broker
        return super().close(reason, exc)

    def _look(self, earlier: tuple[int, int] | None, quiet_seconds: float) -> None:
        self._next_look = None
        if not self._requests:
            return
        number, request, _ = self._requests[0]
        step_seconds = self._silence_seconds / _LOOKS
        heard = number, len(self._reader._buffer)  # a large answer may take long, as long as it comes
        quiet_seconds = quiet_seconds + step_seconds if heard == earlier else 0
        if quiet_seconds < self._silence_seconds + _held_seconds(request) - step_seconds / 2:
            self._next_look = self._loop.call_later(step_seconds, self._look, heard, quiet_seconds)
            return
        log.warning("%s. That connection is given up.", self._no_answer())
        for _, _, answer in self._requests:
            if not answer.done():
                answer.set_exception(KafkaConnectionError(self._no_answer()))
        self.close(conn.CloseReason.CONNECTION_TIMEOUT)

    def _no_answer(self) -> str:
        return f"no answer from Kafka at {self.host}:{self.port} in {self._silence_seconds:g} s"


def _held_seconds(request: Any) -> float:
    """A fetch waits for records, and a join for the sessions of dead members to end."""
    return float(getattr(request, "max_wait_time", 0) or getattr(request, "session_timeout", 0)) / 1000


async def _assign_with_metadata(coordinator: Any, joined: Any) -> Any:
    """A leader whose request for metadata was lost would give nobody any partition, and not ask again."""
    while True:
        # A consumer that is stopped meanwhile may never get its answer, and waits for this before it ends.
        updated = asyncio.ensure_future(coordinator._client.force_metadata_update())
        await asyncio.wait([updated, coordinator._closing], return_when=asyncio.FIRST_COMPLETED)
        if coordinator._closing.done():
            raise KafkaConnectionError("the consumer is stopping")
        if updated.result():
            return await _assign(coordinator, joined)
        await asyncio.sleep(_RETRY_SECONDS)


conn.AIOKafkaConnection = Connection
_assign, GroupCoordinator._perform_assignment = GroupCoordinator._perform_assignment, _assign_with_metadata
