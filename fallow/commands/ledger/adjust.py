"""`fallow ledger reprice` and `reattribute`, which correct what is booked."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from common.errors import FallowError
from fallow.commands.ledger.options import (
    Clusters,
    DryRun,
    From,
    Location,
    MonthOption,
    Reason,
    To,
    new_adjustment,
    opened,
    publish_now,
    require_config,
    selection_of,
)
from fallow.options import Config, Format, Output
from schemas.events.ledger import Adjustment
from schemas.settings.config import Settings
from schemas.settings.ledger import Assignment, Whose

if TYPE_CHECKING:
    from sinks.ledger.adjust import Restate
    from sinks.ledger.selection import Selection
    from sinks.ledger.store import Ledger

_PATTERN = "Wildcards are allowed."


def reprice(
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Book the difference to the prices that the config now has for a period, for its cluster."""
    from sinks.ledger.reprice import Repricer

    adjustment = new_adjustment("reprice", reason)
    require_config(config, location, "has the prices")
    with opened(config, location) as (settings, ledger):
        selection = _own_cluster(_period(ledger, month, start, end, None), settings, ledger)
        repricer = Repricer(ledger, settings)
        _run(settings, ledger, selection, adjustment, repricer, repricer.left_alone, dry_run, output)


def reattribute(
    month: MonthOption = None,
    start: From = None,
    end: To = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NAME", help=f"Only this one. {_PATTERN}")
    ] = None,
    workload: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Only this one, such as Job/train. {_PATTERN}")
    ] = None,
    team: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Only this team's, or with '' nobody's. {_PATTERN}")
    ] = None,
    person: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"Only this person's, or with '' nobody's. {_PATTERN}")
    ] = None,
    to_team: Annotated[str, typer.Option(metavar="NAME", help="Charge it to this team.")] = "",
    to_cost_centre: Annotated[str, typer.Option(metavar="NAME", help="Charge it to this cost centre.")] = "",
    clusters: Clusters = None,
    reason: Reason = "",
    dry_run: DryRun = False,
    location: Location = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Move charges to another team or cost centre. With none named, apply the config's mapping."""
    from sinks.ledger.dimensions import PLATFORM, UNATTRIBUTED
    from sinks.ledger.reattribute import by_mapping

    adjustment = new_adjustment("reattribute", reason)
    given = {"namespace": namespace, "workload": workload, "team": team, "person": person}
    match = {key: text.removeprefix(UNATTRIBUTED) for key, text in given.items() if text is not None}
    to_team, to_cost_centre = to_team.strip(), to_cost_centre.strip()
    if made_up := {PLATFORM, UNATTRIBUTED}.intersection((to_team, to_cost_centre)):
        raise FallowError(f"{made_up.pop()} is a row of the reports, and not a name to charge.")
    if bool(match) != bool(to_team or to_cost_centre):
        raise FallowError(
            "say both what to move, with --namespace, --workload, --team or --person, "
            "and where to, with --to-team or --to-cost-centre."
        )
    with opened(config, location) as (settings, ledger), ExitStack() as stack:
        selection = _period(ledger, month, start, end, clusters)
        if match:
            whose = match.pop("person", "*")
            try:
                order = Assignment(match=Whose(**match), team=to_team, cost_centre=to_cost_centre)
            except ValueError as error:
                raise FallowError(f"{error}.") from None
            restate = stack.enter_context(_move(settings, ledger, selection, adjustment, order, whose))
        elif settings.attribution:
            selection = selection if clusters else _own_cluster(selection, settings, ledger)
            restate = by_mapping(settings.attribution)
        else:
            raise FallowError("the config has no `attribution` to apply. Add one, or give --to-team.")
        _run(settings, ledger, selection, adjustment, restate, {}, dry_run, output)


@contextmanager
def _move(
    settings: Settings,
    ledger: "Ledger",
    selection: "Selection",
    adjustment: Adjustment,
    order: Assignment,
    person: str,
) -> Iterator["Restate"]:
    from sinks.ledger.adjust import adjust
    from sinks.ledger.reattribute import NewCostCentre, by_order

    with ledger.reading() as connection:
        found = NewCostCentre(connection, ledger.calendar, selection, order.team, settings.attribution)
    restate = by_order(order, found, person)
    if not order.cost_centre and len(found.booked) > 1:  # so that a refusal comes before any booking
        adjust(ledger, selection, adjustment, restate, dry_run=True)
    yield restate
    if found.is_unknown:
        note = f"note: {order.team} has no known cost centre, so the hours get none. See --to-cost-centre."
        typer.echo(note, err=True)


def _period(
    ledger: "Ledger", month: str | None, start: str | None, end: str | None, clusters: list[str] | None
) -> "Selection":
    if not (month or start):
        raise FallowError("say which hours to correct, with --month or --from.")
    return selection_of(ledger, month, start, end, clusters)


def _own_cluster(selection: "Selection", settings: Settings, ledger: "Ledger") -> "Selection":
    """A config's prices and mapping are those of its own cluster."""
    try:
        return replace(
            selection, clusters=selection_of(ledger, None, None, None, [settings.cluster]).clusters
        )
    except FallowError as error:
        raise FallowError(f"{error} Give this command that cluster's config.") from None


def _run(
    settings: Settings,
    ledger: "Ledger",
    selection: "Selection",
    adjustment: Adjustment,
    restate: "Restate",
    left_alone: Mapping[str, int],
    dry_run: bool,
    output: Format,
) -> None:
    from fallow.progress import shown_task
    from fallow.report.adjustment import show_change
    from sinks.ledger.adjust import adjust

    with shown_task("Correcting") as advance:
        change = adjust(ledger, selection, adjustment, restate, dry_run=dry_run, advance=advance)
    show_change(change, adjustment, left_alone, output, dry_run=dry_run)
    if change.corrected and not dry_run:
        publish_now(settings, ledger)
