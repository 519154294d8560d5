"""`fallow prices` and `fallow topics`: what the config comes to."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from common.times import LATEST_MS, format_time
from common.words import printable
from fallow.commands.history import Url, echo_opencost_rules
from fallow.options import Config, Format, Kafka, Output, echo_json, settings_of

if TYPE_CHECKING:
    from connectors.prices.rates import Rate


def prices(
    config: Config = None,
    output: Output = Format.TEXT,
    opencost: Annotated[
        bool, typer.Option("--opencost", help="Instead, write rules from OpenCost's prices in Prometheus.")
    ] = False,
    url: Url = None,
) -> None:
    """List the price rules and the rate cards' rows, in the order in which they are tried."""
    from rich.console import Console

    from connectors.clouds.list_prices import LIST_NAME
    from connectors.prices import price_book
    from fallow.report.table import Table
    from fallow.report.terminal import print_table

    settings = settings_of(config)
    if opencost:
        echo_opencost_rules(url, settings, output)
        return
    if url:
        raise typer.BadParameter("it needs --opencost", param_hint="--prometheus")
    book = price_book(settings)
    rates = [*book.rules, *book.rows]
    if output is Format.JSON:
        echo_json(
            {
                "currency": settings.currency,
                "time_zone": settings.ledger.calendar().name,
                "prices": [_described(rate) for rate in rates],
                "bundled_list": LIST_NAME if book.uses_list else None,
                "notes": book.notes,
            }
        )
        return
    if rates:
        columns = ["Where", "Name", "In force (UTC)", "Per", f"{settings.currency} an hour"]
        print_table(Table("Prices", columns, [_cells(rate) for rate in rates], 4), Console())
    rest = f"the {LIST_NAME}, as an estimate" if book.uses_list else "no price"
    typer.echo(f"\nA node that no rule or row matches has {rest}.")
    for note in book.notes:
        typer.echo(printable(note))


def _described(rate: "Rate") -> dict[str, object]:
    from connectors.prices.rates import plain

    return {
        "name": rate.name,
        "source": rate.source,
        "where": rate.place or rate.origin,
        "match": rate.match,
        "purchase": "spot" if rate.is_for_spot else rate.kind,
        "per": rate.per,
        "per_hour": rate.node_hour(cards=1),
        "as_written": {"amount": plain(rate.amount), "currency": rate.currency},
        "from": format_time(rate.from_ms) if rate.from_ms else None,
        "until": format_time(rate.until_ms) if rate.until_ms < LATEST_MS else None,
    }


def _cells(rate: "Rate") -> list[str]:
    span = [f"from {format_time(rate.from_ms)}"] if rate.from_ms else []
    span += [f"before {format_time(rate.until_ms)}"] if rate.until_ms < LATEST_MS else []
    per = "GPU" if rate.per == "gpu" else "node"
    return [rate.place or rate.origin, rate.name, " ".join(span) or "always", per, rate.node_hour(cards=1)]


def topics(config: Config = None, kafka: Kafka = None, output: Output = Format.TEXT) -> None:
    """Print the commands that create Fallow's topics, for a site that creates its own."""
    from connectors.bus.kafka_topics import DEFAULT_REPLICATION, fixed_keys, topic_config
    from fallow.storage import topic_specs

    settings = settings_of(config, kafka)
    brokers = settings.kafka.brokers = settings.kafka.brokers or "HOST:PORT"
    replication = settings.kafka.replication or DEFAULT_REPLICATION
    configs = {
        spec: topic_config(spec, replication, without=fixed_keys(brokers)) for spec in topic_specs(settings)
    }
    if output is Format.JSON:
        echo_json(
            [
                {
                    "name": spec.name,
                    "partitions": spec.partitions,
                    "replication_factor": replication,
                    "config": own,
                }
                for spec, own in configs.items()
            ]
        )
        return
    for spec, own in configs.items():
        words = ["kafka-topics.sh", "--bootstrap-server", brokers, "--create", "--topic", spec.name]
        words += ["--partitions", str(spec.partitions), "--replication-factor", str(replication)]
        words += [word for key, value in own.items() for word in ("--config", f"{key}={value}")]
        print(shlex.join(words))
