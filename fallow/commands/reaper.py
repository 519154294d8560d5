"""`fallow snooze`, `restore`, `pause` and `resume`."""

from typing import Annotated
from uuid import uuid4

import typer

from common.errors import FallowError
from common.times import DAY_MS, MINUTE_MS, Duration
from common.user import user_name
from common.words import printable
from fallow.options import Config, Kafka, duration_option, settings_of
from fallow.process import run_until_signalled
from schemas.settings.config import Settings

Target = Annotated[
    str, typer.Argument(metavar="NAMESPACE/[KIND/]NAME", help="A workload, or one of its pods.")
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for others to read.")]


def snooze(
    target: Target,
    length: Annotated[
        Duration | None, typer.Option("--for", parser=duration_option, metavar="DURATION", help="Such as 4h.")
    ] = None,
    reason: Reason = "",
    lift: Annotated[bool, typer.Option("--lift", help="End the snooze now.")] = False,
    config: Config = None,
) -> None:
    """Keep Fallow off a workload for a while. Uses your own Kubernetes credentials."""
    from sinks.reaper import by_hand

    if lift == (length is not None):
        raise FallowError("give --for, such as --for 4h, or else --lift.")
    if length and not MINUTE_MS <= length.ms <= 365 * DAY_MS:
        raise FallowError("--for must be from 1m to 365d. For longer, use the fallow/exempt annotation.")
    _say(run_until_signalled(by_hand.snooze(settings_of(config), target, length.ms if length else 0, reason)))


def restore(target: Target, config: Config = None) -> None:
    """Undo Fallow's latest action on a workload. Uses your own Kubernetes credentials."""
    from sinks.reaper import by_hand

    _say(run_until_signalled(by_hand.restore(settings_of(config), target)))


def pause(reason: Reason = "", config: Config = None, kafka: Kafka = None) -> None:
    """Stop the reaper from acting, until `fallow resume`."""
    _say(run_until_signalled(_switch(settings_of(config, kafka), reason, paused=True)))


def resume(config: Config = None, kafka: Kafka = None) -> None:
    """Let the reaper act again, after `fallow pause` or after its breaker has tripped."""
    _say(run_until_signalled(_switch(settings_of(config, kafka), "", paused=False)))


async def _switch(settings: Settings, reason: str, *, paused: bool) -> str:
    from connectors.clock import now_ms
    from fallow.storage import open_bus, require_fallow
    from schemas.records.control import Paused

    await require_fallow(settings)  # a pause that went to the wrong place would be worse than none
    record = Paused(id=uuid4().hex, sent_ms=now_ms(), by=user_name(), paused=paused, reason=reason[:200])
    async with open_bus(settings) as bus:
        await bus.send([record.message(settings.topics())])
    return f"The reaper of cluster {settings.cluster} {'is paused' if paused else 'may act again'}."


def _say(outcome: str | None) -> None:
    if outcome is None:
        raise FallowError("interrupted. It may or may not have been done.")
    typer.echo(printable(outcome))
