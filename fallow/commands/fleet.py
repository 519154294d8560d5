"""Commands that look at the fleet: `nodes`, `tail`, `explain`, `fit` and `jobs`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from msgspec.structs import replace

from common.errors import FallowError
from common.times import SECOND_MS, floor_to, format_time
from common.words import printable
from fallow.options import (
    SERVED,
    At,
    Config,
    End,
    Format,
    Kafka,
    MaybeRecording,
    Output,
    Selectors,
    Start,
    check_at,
    echo_json,
    selector_option,
    settings_of,
)
from fallow.process import run_until_signalled
from schemas.records.scheduling import GPU, Toleration, selects
from schemas.settings.config import Shape


def nodes(
    recording: MaybeRecording = None,
    selectors: Selectors = None,
    at_ms: At = None,
    config: Config = None,
    output: Output = Format.TEXT,
) -> None:
    """List the GPU nodes, with MIG, sharing, and what is held and free. Only reads from the cluster."""
    from rich.console import Console

    from fallow.offline.node_listing import live_census, recorded_census
    from fallow.report.nodes import row_of, table_of, total_of
    from fallow.report.terminal import print_table

    check_at(at_ms, recording)
    selector = selector_option(selectors)
    settings = settings_of(config)
    census = run_until_signalled(
        recorded_census(recording, at_ms, config, settings) if recording else live_census(settings)
    )
    if census is None:
        raise FallowError("interrupted.")
    rows = [row_of(node) for node in census.nodes if selects(selector, node.host.labels)]
    time = format_time(floor_to(census.time_ms, SECOND_MS))
    if output is Format.JSON:
        echo_json({"time": time, "nodes": rows, "notes": census.notes})
        return
    if rows:
        console = Console()
        if not console.is_terminal:  # one line for each node, for grep
            console.width = 1000
        print_table(table_of(rows, f"GPU nodes at {time}"), console)
        typer.echo(f"\n{total_of(rows)}")
    else:
        typer.echo(
            "No GPU node matches the selector." if census.nodes else f"There is no GPU node at {time}."
        )
    for note in census.notes:
        typer.echo(note)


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


def explain(
    name: Annotated[
        str, typer.Argument(metavar="NAMESPACE/[KIND/]NAME", help="A workload, or one of its pods.")
    ],
    recording: Annotated[
        Path | None, typer.Argument(metavar="RECORDING", help="A recording. Without one, a running Fallow.")
    ] = None,
    at_ms: At = None,
    config: Config = None,
    kafka: Kafka = None,
    output: Output = Format.TEXT,
) -> None:
    """Tell a workload's evidence and rule, and what happens next and when, or why nothing will."""
    from fallow.explain.sources import Target, from_recording, from_running

    try:
        target = Target.parse(name)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    check_at(at_ms, recording)
    settings = settings_of(config, kafka, without=(*SERVED, "kafka") if recording else SERVED)
    story = run_until_signalled(
        from_recording(recording, at_ms, config, settings, target)
        if recording
        else from_running(settings, target)
    )
    if story is None:
        raise FallowError("interrupted.")
    if output is Format.JSON:
        echo_json(story)
        return
    typer.echo(printable(story.summary))
    for title, lines in story.sections().items():
        if lines:
            typer.echo("\n".join(["", title, *(f"  {printable(line)}" for line in lines)]))


def fit(
    gpus: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="For each pod.")],
    recording: MaybeRecording = None,
    pods: Annotated[int, typer.Option(min=1, max=1_000_000, metavar="N", help="That start together.")] = 1,
    within: Annotated[
        str, typer.Option(metavar="LABEL", help="All pods must be on nodes that share this label's value.")
    ] = "",
    resource: Annotated[str, typer.Option(metavar="NAME", help="What --gpus counts.")] = GPU,
    request: Annotated[
        list[str] | None, typer.Option(metavar="NAME=AMOUNT", help="For each pod, such as memory=64Gi.")
    ] = None,
    selectors: Selectors = None,
    tolerate: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="A taint, besides that of the GPUs.")
    ] = None,
    at_ms: At = None,
    config: Config = None,
    kafka: Kafka = None,
    output: Output = Format.TEXT,
) -> None:
    """Say whether a job fits, where, and what would unblock it. Only reads from the cluster."""
    from fallow.offline.snapshots import live_snapshot, recorded_snapshot
    from fallow.report.fit import answer_for, print_answer

    check_at(at_ms, recording)
    selector = selector_option(selectors)
    taints = [text.partition("=") for text in tolerate or ()]
    try:
        shape = Shape(
            name="job",
            gpus=gpus,
            pods=pods,
            resource=resource,
            within=within,
            requests=dict(_amounts(request)),
            tolerations=[
                Toleration(key, "Equal" if equals else "Exists", value) for key, equals, value in taints
            ],
        )
    except ValueError as error:
        raise FallowError(str(error)) from None
    settings = settings_of(config, kafka)
    snapshot = run_until_signalled(
        recorded_snapshot(recording, at_ms, config, settings) if recording else live_snapshot(settings)
    )
    if snapshot is None:
        raise FallowError("interrupted.")
    job = shape.pod_set()
    answer = answer_for(replace(job, needs=replace(job.needs, selector=selector)), snapshot)
    if output is Format.JSON:
        echo_json(answer)
    else:
        print_answer(answer)


def _amounts(texts: list[str] | None) -> dict[str, str]:
    pairs = [each.partition("=") for text in texts or () for each in text.split(",")]
    if not all(key.strip() and equals for key, equals, _ in pairs):
        raise typer.BadParameter("write it as NAME=AMOUNT", param_hint="--request")
    return {key.strip(): value.strip() for key, _, value in pairs}


def jobs(
    start_ms: Start = None,
    end_ms: End = None,
    config: Config = None,
    kafka: Kafka = None,
    output: Output = Format.TEXT,
) -> None:
    """Print how long each shape of job waited and what came of it, over the last 30 days or the period."""
    from rich.console import Console

    from common.times import LATEST_MS, parse_time
    from fallow.report.shapes import Shapes
    from fallow.report.terminal import print_table
    from fallow.tail import Filter, expand_types, tail
    from schemas.events.jobs import JobEvent

    shapes, decode = Shapes(), msgspec.json.Decoder(JobEvent).decode

    def add(line: str) -> None:
        try:
            event = decode(line)
        except (ValueError, RecursionError) as error:
            raise FallowError(
                f"the jobs topic holds an event that this Fallow cannot read: {error}"
            ) from None
        # An event's time is the end of its minute.
        if (start_ms or 0) < parse_time(event.time) <= (end_ms or LATEST_MS):
            shapes.add(event)

    wanted = Filter(expand_types(["job"]), [], [])
    run_until_signalled(
        tail(settings_of(config, kafka), wanted, add, as_json=True, from_start=True, follow=False)
    )
    if output is Format.JSON:
        echo_json(shapes.figures())
    elif tables := [table for table in shapes.tables() if table.rows]:
        for table in tables:
            print_table(table, Console())
    else:
        typer.echo("No GPU job started or ended in the period.")
