"""The GPU nodes at one instant, with their cards split by the code that books the ledger."""

from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from rich.progress import Progress

from connectors.clock import now_ms
from connectors.kubernetes.records import Records
from connectors.kubernetes.sighting import Sighting
from fallow.folding import Source, folded_here, past_the_end
from fallow.text import printable
from schemas.dead_letters import DeadLetter
from schemas.errors import FallowError
from schemas.lifecycle import Change, Node, Pod, Stop
from schemas.objects import Host
from schemas.settings import Settings
from schemas.times import MINUTE_MS
from streams.folds.attribution import Attribution, Whereabouts
from streams.folds.books import Books
from streams.folds.cluster import Cluster
from streams.folds.occupancy import NodeChange, Occupancy, Stretch
from streams.folds.states import book


class GpuNode(NamedTuple):
    record: Node
    host: Host
    pods: list[Pod]  # that hold its GPUs
    held: Fraction  # in cards, as are the next two
    free: Fraction
    unavailable: Fraction


class Census(NamedTuple):
    nodes: list[GpuNode]
    time_ms: int
    notes: list[str]


async def recorded_census(folder: Path, at_ms: int | None, config: Path | None, settings: Settings) -> Census:
    source = Source(folder, None, at_ms, [config] if config else [], only_last_ms=MINUTE_MS)
    async with folded_here(source, settings, Progress(disable=True)) as done:
        time_ms = done.period.end_ms - 1
        nodes = gpu_nodes(done.recording.sightings.in_order(), settings, time_ms)
    return Census(nodes, time_ms, past_the_end(done.recording) + done.letters.notes())


async def live_census(settings: Settings) -> Census:
    from connectors.kubernetes.client import REQUEST_ERRORS, connect
    from connectors.kubernetes.listing import list_once
    from connectors.kubernetes.watcher import DEVICES, PLACES

    letters: list[DeadLetter] = []
    async with connect(settings.kubernetes) as api:
        try:
            sightings = await list_once(api, PLACES + DEVICES, letters.append)
        except REQUEST_ERRORS as error:
            raise FallowError(
                f"cannot list nodes and pods at {api.host}: {str(error) or 'timed out'}. "
                "`fallow doctor` says what to change."
            ) from error
    notes = [f"Skipped as unusable: {len(letters):,}. The first: {printable(str(it))}" for it in letters[:1]]
    time_ms = now_ms()
    return Census(gpu_nodes(sightings, settings, time_ms), time_ms, notes)


def gpu_nodes(sightings: Iterable[Sighting], settings: Settings, time_ms: int) -> list[GpuNode]:
    """In the order of their names. Later sightings count too, since they may tell of an earlier time."""
    records = Records(settings)
    for sighting in sightings:
        records.see(sighting)
    records.add_to_lifecycle(Stop(time_ms=time_ms + 1))
    records.pass_to(time_ms + 1)
    lifecycle, objects = (_up_to(time_ms, each) for each in records.drain())

    cluster = Cluster()
    for record in objects:
        cluster.apply(record)
    changes: dict[str, list[NodeChange]] = defaultdict(list)
    for change in lifecycle:
        if isinstance(change, NodeChange) and (name := getattr(change, "node", None)) in cluster.hosts:
            changes[name].append(replace(change, time_ms=time_ms))
    return [
        _split(stretch, cluster.hosts[name], settings)
        for name in sorted(changes)
        for stretch in Occupancy().walk(changes[name], time_ms, time_ms + 1)
    ]


def _up_to(time_ms: int, records: list[Change]) -> list[Change]:
    earlier = (record for record in records if record.time_ms <= time_ms)
    return sorted(earlier, key=lambda record: (record.time_ms, record.sequence))


def _split(stretch: Stretch, host: Host, settings: Settings) -> GpuNode:
    """Books one millisecond with no samples, in which all that is held is `unmeasured`."""
    rules, books, pods = settings.rules(0), Books(stretch.start_ms), [stay.pod for stay in stretch.stays]
    unsampled, span_ms = Attribution({}, {}, rules), (stretch.start_ms, stretch.end_ms)
    tracks = {
        pod.uid: unsampled.tracks(pod, Whereabouts(), stretch.node, stretch.sharers, *span_ms) for pod in pods
    }
    book(books, stretch, tracks, rules)
    cards: dict[str, Fraction] = defaultdict(Fraction)
    for account, parts in books.part_ms.items():
        cards[account.state] += Fraction(parts, stretch.terms.parts_per_card)
    return GpuNode(stretch.node, host, pods, cards["unmeasured"], cards["free"], cards["unavailable"])
