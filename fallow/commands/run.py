"""`fallow run`, the live pipeline, and `fallow doctor`, which checks what it needs."""

import logging
from typing import Annotated

import typer

from common.errors import FallowError
from common.times import HOUR_MS, SECOND_MS, Duration
from fallow.options import Config, Format, Kafka, Monitoring, Output, duration_option, echo_json, settings_of
from fallow.process import run_until_signalled
from fallow.roles import Role

_DEFAULT_TIMEOUT = Duration(10 * SECOND_MS)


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

    run_until_signalled(run(settings_of(config, kafka, monitoring, without=()), role or [], shard))


def doctor(
    config: Config = None,
    kafka: Kafka = None,
    role: Annotated[
        list[Role] | None, typer.Option(help="Check only what this role needs. May be repeated.")
    ] = None,
    timeout: Annotated[
        Duration | None,
        typer.Option(
            parser=duration_option,
            metavar="DURATION",
            help=f"For a source to answer; by default, {_DEFAULT_TIMEOUT}. All checks end in 6 times that.",
        ),
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 after a warning too.")] = False,
    output: Output = Format.TEXT,
) -> None:
    """Check each source and permission, and say what to change. Only reads. Exits with 1 after a fault."""
    from rich.console import Console

    from fallow.doctor.checks import Check, sentence
    from fallow.doctor.report import print_checks, tally
    from fallow.run import roles_to_run

    timeout = timeout or _DEFAULT_TIMEOUT
    if not SECOND_MS <= timeout.ms <= HOUR_MS:
        raise typer.BadParameter("it must be from 1s to 1h", param_hint="--timeout")
    if not logging.getLogger().isEnabledFor(logging.INFO):  # the checks say the same, and more plainly
        logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        settings = settings_of(config, kafka, without=())
        roles = roles_to_run(settings, role or [])
    except FallowError as error:
        checks = [Check("config", "fault", sentence(error), "Correct that. Nothing else was checked.")]
    else:
        from fallow.doctor.run import examine

        checks = examine(settings, roles, timeout.seconds)
    faults, warnings = tally(checks)
    if output is Format.JSON:
        echo_json({"faults": faults, "warnings": warnings, "checks": checks})
    else:
        print_checks(checks, Console())
    if faults or (strict and warnings):
        raise typer.Exit(1)
