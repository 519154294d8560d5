"""Keeps a Socket Mode connection, over which Slack sends the presses."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from slack_sdk.socket_mode.aiohttp import SocketModeClient
from slack_sdk.socket_mode.async_client import AsyncBaseSocketModeClient
from slack_sdk.socket_mode.request import SocketModeRequest
from slack_sdk.socket_mode.response import SocketModeResponse

from common import metrics
from common.times import SECOND_MS
from sinks.chat.clock import Clock
from sinks.chat.send_queues import Failure, backoff_ms, describe
from sinks.chat.slack_api import SILENT, SlackApi

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 15
_CHECK_SECONDS = 1


class _OneConnection(SocketModeClient):
    """Left to itself, the SDK retries a spent URL for ever, and says why only in its own log."""

    is_spent = False

    async def connect_to_new_endpoint(self, force: bool = False) -> None:
        self.is_spent = True


async def listen(
    api: SlackApi, app_token: str, take: Callable[[dict[str, Any]], Awaitable[None]], clock: Clock
) -> None:
    async def answer(client: AsyncBaseSocketModeClient, request: SocketModeRequest) -> None:
        # Slack allows three seconds for this.
        await client.send_socket_mode_response(SocketModeResponse(request.envelope_id))
        if request.type == "interactive":
            await take(request.payload)

    failures = 0
    while True:
        client = _OneConnection(app_token, logger=SILENT, web_client=api.client)
        client.socket_mode_request_listeners.append(answer)
        wait_ms = 0
        try:
            client.wss_uri = await api.socket_url()
            await _connect(client)
            failures = 0
            metrics.BUTTONS_UP.set(1)
            await clock.sleep(_CHECK_SECONDS)
            while not client.is_spent and await client.is_connected():
                await clock.sleep(_CHECK_SECONDS)
            if not client.is_spent or client.stale:  # and not as Slack asks every few hours
                log.warning("Slack's socket has closed or fallen silent. Another is opened.")
        except Exception as error:
            failure = error if isinstance(error, Failure) else Failure(describe(error))
            failures += 1
            metrics.BUTTONS_UP.set(0)
            wait_ms = max(failure.wait_ms, backoff_ms(failures))
            log.warning("Slack's buttons are down: %s. Trying again in %d s.", failure, wait_ms // SECOND_MS)
        finally:
            await client.close()  # type: ignore[no-untyped-call]
        await clock.sleep(wait_ms / SECOND_MS)


async def _connect(client: SocketModeClient) -> None:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            await client.connect()  # type: ignore[no-untyped-call]
    except TimeoutError:
        raise Failure("the WebSocket did not open") from None
