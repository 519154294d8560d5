"""What the ledger's commands share: which ledger and period, who is asking, and publishing the result."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from common.billing import Calendar, parse_month
from common.errors import FallowError
from common.ids import derive_id
from common.times import format_time, parse_time
from common.user import user_name
from connectors.clock import now_ms
from fallow.options import settings_of
from fallow.process import run_until_signalled
from schemas.events.ledger import Adjustment, AdjustmentKind, Overhead
from schemas.settings.config import Settings

if TYPE_CHECKING:
    from sinks.ledger.selection import Selection
    from sinks.ledger.store import Ledger

_MOST_REASON_CHARS = 500
_CACHE_MIB = 32  # a command may go through a whole month, and soon ends


def month_option(text: str) -> str:
    try:
        return parse_month(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Location = Annotated[
    str | None, typer.Option("--ledger", metavar="FILE|URL", help="Use this ledger, and not the config's.")
]
MonthOption = Annotated[
    str | None, typer.Option("--month", parser=month_option, metavar="YYYY-MM", help="A billing month.")
]
From = Annotated[
    str | None,
    typer.Option(
        "--from", metavar="TIME", help="Start, such as 2026-09-17. In the billing time zone by default."
    ),
]
To = Annotated[str | None, typer.Option("--to", metavar="TIME", help="End, which is not included.")]
Clusters = Annotated[
    list[str] | None, typer.Option("--cluster", metavar="NAME", help="Only this cluster. May be repeated.")
]
OverheadOption = Annotated[
    Overhead | None,
    typer.Option("--overhead", help="Who bears the cost of free, stranded and unavailable GPUs."),
]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever reads the ledger later.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be booked, and book nothing.")]


@contextmanager
def opened(
    config: Path | None,
    location: str | None,
    *,
    create: bool = False,
    dry_run: bool = False,
    cache_mib: int = _CACHE_MIB,
) -> Iterator[tuple[Settings, "Ledger"]]:
    """A dry run that would create the ledger gets an empty one that does not last."""
    from fallow.storage import ledger_location
    from sinks.ledger.store import Ledger, NoLedger

    settings = settings_of(config)
    time_zone = settings.ledger.time_zone
    with ExitStack() as stack:
        try:
            place = location or ledger_location(settings)
            ledger = Ledger(place, time_zone, create=create and not dry_run, cache_mib=cache_mib)
        except NoLedger:
            if not create:
                raise
            ledger = Ledger(Path(stack.enter_context(TemporaryDirectory())) / "ledger.db", time_zone)
            ledger.name = "a new ledger"
        stack.callback(ledger.close)
        settings.ledger.time_zone = ledger.calendar.name  # for the dates of prices
        yield settings, ledger


def require_config(config: Path | None, location: str | None, why: str) -> None:
    """A ledger that is named by hand was hardly written with the defaults, and a booking is for good."""
    if location and not config:
        raise FallowError(f"give --config as well: it {why}.")


def selection_of(
    ledger: "Ledger", month: str | None, start: str | None, end: str | None, clusters: list[str] | None = None
) -> "Selection":
    from sinks.ledger.selection import Selection, known_clusters

    if month and (start or end):
        raise FallowError("give a month, or --from and --to, but not both.")
    start_ms, end_ms = (_instant_ms(text, ledger.calendar) if text else None for text in (start, end))
    if start_ms is not None and end_ms is not None and end_ms <= start_ms:
        raise FallowError("the period must end after it starts. Its end is not included.")
    if clusters:
        with ledger.reading() as connection:
            known = known_clusters(connection)
        if unknown := sorted(set(clusters) - set(known)):
            raise FallowError(
                f"the ledger has no cluster {unknown[0]}. It has: {', '.join(known) or 'none'}."
            )
    return Selection(month, start_ms, end_ms, tuple(clusters or ()))


def _instant_ms(text: str, calendar: Calendar) -> int:
    try:
        parse_time(text)
    except ValueError as error:
        raise FallowError(f"{error}.") from None
    return max(0, calendar.instant_ms(datetime.fromisoformat(text)))


def new_adjustment(kind: AdjustmentKind, reason: str) -> Adjustment:
    if len(reason) > _MOST_REASON_CHARS:
        raise FallowError(f"--reason may have at most {_MOST_REASON_CHARS} characters.")
    made, by = format_time(now_ms()), user_name()
    return Adjustment(derive_id(kind, made, by, reason), kind, made, by, reason)


def publish_now(settings: Settings, ledger: "Ledger") -> None:
    """Sends this cluster's share to its topic, if that is in reach. The ledger roles send the rest."""
    from aiokafka.errors import KafkaError

    from fallow.report.verification import unpublished_note
    from fallow.storage import has_topics, ledger_location, open_bus
    from sinks.ledger.outbox import publish, waiting

    async def send() -> None:
        # What is tried out on a copy of the ledger must never reach the topic.
        if ledger.location == ledger_location(settings) and await has_topics(settings):
            async with open_bus(settings) as bus:
                await publish(ledger, settings.cluster, bus, settings.topics())

    try:
        run_until_signalled(send())
    except (FallowError, KafkaError, OSError) as error:
        typer.echo(f"warning: {error}", err=True)
    with ledger.reading() as connection:
        if clusters := waiting(connection):
            typer.echo(unpublished_note(clusters), err=True)
