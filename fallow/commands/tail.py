"""`fallow tail`: the events, as they come."""

from typing import Annotated

import typer

from fallow.options import Config, Format, Kafka, Output, settings_of
from fallow.process import run_until_signalled


def tail(
    types: Annotated[
        list[str] | None, typer.Option("--type", metavar="TYPE", help="Such as idle, idle.opened or ledger.")
    ] = None,
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", metavar="NAME", help="Only this namespace.")
    ] = None,
    team: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this team.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as -o json.")] = False,
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin with the events so far.")] = False,
    follow: Annotated[bool, typer.Option(help="With --no-follow, print the events so far and stop.")] = True,
    config: Config = None,
    kafka: Kafka = None,
    output: Output = Format.TEXT,
) -> None:
    """Follow the events of a running Fallow. Each filter may be repeated. JSON is a CloudEvent a line."""
    from fallow.tail import Filter, expand_types, tail

    wanted = Filter(expand_types(types or []), namespace or [], team or [])
    run_until_signalled(
        tail(
            settings_of(config, kafka),
            wanted,
            typer.echo,
            as_json=as_json or output is Format.JSON,
            from_start=from_start,
            follow=follow,
        )
    )
