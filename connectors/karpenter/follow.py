"""Follows Karpenter's log into its topic."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path

from common import liveness, readiness
from common.times import SECOND_MS
from connectors.bus.writer import Writer
from connectors.clock import now_ms
from connectors.karpenter.files import follow_file, follow_stdin
from connectors.karpenter.inbox import LineBuffer
from connectors.karpenter.instances import add_instances
from connectors.karpenter.pods import follow_pods
from connectors.kubernetes.api.client import Kubernetes
from schemas.settings.config import KarpenterSettings, Settings

WRITE_EVERY_MS = 5 * SECOND_MS
# For a line to get from Karpenter to where it can be read. The watermark stays this far behind.
TRANSIT_MS = 2 * SECOND_MS
_SILENCE_SECONDS = 60
_UNREADABLE = "no log of Karpenter's can be read"


async def follow_karpenter(
    settings: KarpenterSettings,
    api: Kubernetes | None,
    writer: Writer,
    tap: Callable[[str], None] | None = None,
    pricing: Settings | None = None,
) -> None:
    """Runs until cancelled, or until stdin ends. `tap` gets the line of each record, with no line ending."""
    started_ms = now_ms()
    with liveness.watched("karpenter"):  # only its writing is, since a log may be missing for any time
        due_ms = await writer.resume(started_ms)
    writer.declare_gap(started_ms)  # what was logged meanwhile is read if it is still there, but may not be
    is_topic_empty = due_ms == started_ms
    inbox = LineBuffer(0 if is_topic_empty else due_ms, writer.reject, tap)

    async def write_until(watermark_ms: int) -> None:
        lines = [add_instances(line, pricing) for line in inbox.take_until(watermark_ms)]
        with liveness.watched("karpenter"):
            await writer.write(lines, watermark_ms)

    readiness.fail("karpenter", _UNREADABLE)
    async with aclosing(_source(settings, api, inbox)) as progress:
        async for read_to_ms in progress:
            readiness.confirm("karpenter", for_seconds=_SILENCE_SECONDS, then=_UNREADABLE)
            watermark_ms = read_to_ms - TRANSIT_MS
            if watermark_ms >= due_ms:
                await write_until(watermark_ms)
                due_ms = watermark_ms + WRITE_EVERY_MS
    await write_until(now_ms())


def _source(
    settings: KarpenterSettings, api: Kubernetes | None, inbox: LineBuffer
) -> AsyncGenerator[int, None]:
    """A source fills the inbox, and now and then yields a time up to which it has read all there was."""
    if settings.file == "-":
        return follow_stdin(inbox)
    if settings.file:
        return follow_file(Path(settings.file), inbox)
    assert api is not None, "reading the logs of pods needs an API server"
    return follow_pods(settings, api, inbox)
