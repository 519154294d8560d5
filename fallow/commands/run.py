"""`fallow run`: the live pipeline, whole or by role."""

from typing import Annotated

import typer

from fallow.options import Config, Kafka, Monitoring, settings_of
from fallow.process import run_until_signalled
from fallow.roles import Role


def run(
    config: Config = None,
    kafka: Kafka = None,
    role: Annotated[
        list[Role] | None, typer.Option(help="Run only this role. May be repeated. Needs Kafka.")
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="INDEX/COUNT", help="Be one of several DCGM connectors.")
    ] = None,
    monitoring: Monitoring = None,
) -> None:
    """Account for a live cluster. With no broker, it is one process with its state in SQLite."""
    from fallow.run import run

    run_until_signalled(run(settings_of(config, kafka, monitoring), role or [], shard))
