"""`fallow rehearse`: how a list of jobs would fare on a list of nodes."""

from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from fallow.options import Config, Format, Output, echo_json, settings_of


class Policy(StrEnum):
    PACK = "pack"
    SPREAD = "spread"
    LEAST_FRAGMENTATION = "least-fragmentation"


class Queueing(StrEnum):
    BACKFILL = "backfill"
    STRICT = "strict"


def rehearse(
    nodes: Annotated[
        Path, typer.Option(metavar="FILE", help="CSV: name, gpus, cpu, memory, model, count, and any labels.")
    ],
    jobs: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="CSV: name, arrival, duration, pods, gpus, cpu, memory, within, models."
        ),
    ],
    policies: Annotated[
        list[Policy] | None,
        typer.Option(
            "--policy",
            metavar="NAME",
            help="pack, spread or least-fragmentation. May be repeated. By default, all.",
        ),
    ] = None,
    queues: Annotated[
        list[Queueing] | None,
        typer.Option("--queue", metavar="NAME", help="backfill, the default, or strict. May be repeated."),
    ] = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """Simulate a list of jobs on a list of nodes, for waits and stranded GPU-hours by job shape."""
    from fallow.rehearse.figures import compare
    from fallow.rehearse.jobs import read_jobs
    from fallow.rehearse.nodes import read_nodes
    from fallow.rehearse.report import print_figures
    from streams.placement.layout import Layout

    levels, hosts = settings_of(config).levels(), read_nodes(nodes)
    job_list, notes = read_jobs(jobs, hosts, levels)
    pairs = dict.fromkeys(product(policies or list(Policy), queues or [Queueing.BACKFILL]))
    figures = compare(
        Layout(hosts), job_list, [(policy.value, queue.value) for policy, queue in pairs], notes
    )
    if output is Format.JSON:
        echo_json(figures)
    else:
        print_figures(figures, Console())
