"""The command line. Each command imports its work when it runs, so that `--help` is quick."""

import io
import shlex
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from fallow.commands import fabric, ledger
from fallow.commands.audit import audit
from fallow.commands.backtest import backtest
from fallow.commands.demo import demo
from fallow.commands.doctor import doctor
from fallow.commands.explain import explain
from fallow.commands.fit import fit
from fallow.commands.jobs import jobs
from fallow.commands.nodes import nodes
from fallow.commands.prices import prices
from fallow.commands.reaper import pause, restore, resume, snooze
from fallow.commands.rehearse import rehearse
from fallow.commands.replay import replay
from fallow.commands.simulate import simulate
from fallow.logs import start_logging
from fallow.options import (
    Config,
    Format,
    Kafka,
    Monitoring,
    Output,
    duration_option,
    echo_json,
    settings_of,
)
from fallow.process import exit_on_error, run_until_signalled
from fallow.roles import Role
from schemas.times import Duration

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(ledger.app, name="ledger")
app.add_typer(fabric.app, name="fabric")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fallow {version('fallow')}")
        raise typer.Exit


@app.callback()
def _options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also log what the libraries do.")] = False,
    log_format: Annotated[
        Format, typer.Option(envvar="FALLOW_LOG_FORMAT", help="With json, each log line is an object.")
    ] = Format.TEXT,
) -> None:
    """Account for every GPU-second in a Kubernetes cluster."""
    start_logging(verbose=verbose, as_json=log_format is Format.JSON)


app.command()(demo)
app.command()(audit)
app.command()(doctor)
app.command()(replay)


@app.command()
def record(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    duration: Annotated[
        Duration | None,
        typer.Option(
            "--for", parser=duration_option, metavar="DURATION", help="Such as 1h. Else until Ctrl-C."
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Record a live cluster, for `fallow replay`. Only reads from the cluster."""
    from fallow.record import record

    counts = run_until_signalled(record(settings_of(config), folder, duration.seconds if duration else None))
    print(f"Wrote {', '.join(counts or ())} in {folder}.")
    print(f"Next: {shlex.join(['fallow', 'replay', str(folder), '--out', 'report'])}")


@app.command()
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


@app.command()
def tail(
    types: Annotated[
        list[str] | None, typer.Option("--type", metavar="TYPE", help="Such as idle, idle.opened or ledger.")
    ] = None,
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Only this namespace.")
    ] = None,
    team: Annotated[list[str] | None, typer.Option(help="Only this team.")] = None,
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


@app.command()
def topics(config: Config = None, kafka: Kafka = None, output: Output = Format.TEXT) -> None:
    """Print the commands that create Fallow's topics, for a site that creates its own."""
    from connectors.bus.kafka_topics import DEFAULT_REPLICATION, topic_config
    from fallow.storage import topic_specs

    settings = settings_of(config, kafka)
    brokers = settings.kafka.brokers = settings.kafka.brokers or "HOST:PORT"
    replication = settings.kafka.replication or DEFAULT_REPLICATION
    if output is Format.JSON:
        echo_json(
            [
                {
                    "name": spec.name,
                    "partitions": spec.partitions,
                    "replication_factor": replication,
                    "config": topic_config(spec, replication),
                }
                for spec in topic_specs(settings)
            ]
        )
        return
    for spec in topic_specs(settings):
        words = ["kafka-topics.sh", "--bootstrap-server", brokers, "--create", "--topic", spec.name]
        words += ["--partitions", str(spec.partitions), "--replication-factor", str(replication)]
        words += [
            word
            for key, value in topic_config(spec, replication).items()
            for word in ("--config", f"{key}={value}")
        ]
        print(shlex.join(words))


app.command()(explain)
app.command()(backtest)
app.command()(fit)
app.command()(jobs)
app.command()(nodes)
app.command()(prices)
app.command()(rehearse)
app.command()(simulate)
app.command()(snooze)
app.command()(restore)
app.command()(pause)
app.command()(resume)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_error():
        app()
