"""Reads a period of Prometheus's history, as a recording to fold."""

from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import FallowError
from common.tasks import together
from common.times import MINUTE_MS, ceil_to, floor_to, format_time
from connectors.clouds.list_prices import LIST_CURRENCY
from connectors.dcgm.unread import unread_notes
from connectors.history.changes import Changes
from connectors.history.client import Client, connect
from connectors.history.implied import Implied
from connectors.history.keys import Keys
from connectors.history.kinds import ALLOCATABLE, CAPACITY, NODE, POD, QUERIED_METRICS, TOLERATIONS
from connectors.history.lacks import StateLacks, pods_lack, samples_lack, silences
from connectors.history.machines import Machines
from connectors.history.objects import SYSTEM_PRIORITIES, Context, Document, watch_events
from connectors.history.present import Present
from connectors.history.samples import SampleReader
from connectors.history.sharing import add_registers
from connectors.history.state import Identity, KubeState, ObjectLife
from connectors.prices import price_book
from connectors.recording.columns import sampled_series
from connectors.recording.observations import Observations
from connectors.recording.period import Period
from connectors.recording.reader import Parsed
from schemas.records.samples import FROZEN_AFTER_MS
from schemas.settings.config import PrometheusSettings, Settings

# Starts a part of the work, given its name and size. What it returns is told of each amount done.
Begin = Callable[[str, float], Callable[[float], None]]

NEEDED = ("kube_node_info", "kube_pod_info", "kube_pod_container_resource_requests")


class Sources(NamedTuple):
    prometheus: PrometheusSettings
    cluster: bool = False  # whether to ask it, by the kubeconfig, about the objects that it still has
    opencost: bool = False  # whether its prices come before the bundled list's


class History(NamedTuple):
    source: str  # the URL, without its password
    period: Period  # from where the data starts, if that is later than what was asked for
    parsed: Parsed
    lacks: list[str]
    silences: list[Period]  # in which nothing is known of pods and nodes
    warnings: list[str]  # the server's own, if it gave only part of what it was asked for


async def write_history(
    folder: Path,
    settings: Settings,
    sources: Sources,
    period: Period,
    *,
    labels: Collection[str] = (),
    begin: Begin = lambda *_: lambda _: None,
    tell: Callable[[str], None] = lambda _: None,
) -> History:
    """The samples go into the folder. `tell` is given what is being waited for.

    `labels` are keys to look for besides the settings' own.
    """
    book = price_book(settings)
    if sources.opencost and not book.uses_list:
        raise FallowError(f"OpenCost's prices are in {LIST_CURRENCY}. Add that to exchange_rates.")
    matched = {*labels, *(key for each in settings.policies for key in each.match.labels), *book.label_keys()}
    wanted = [*matched, *settings.team_labels, *settings.cost_centre_labels, *settings.workload_labels]
    wanted += settings.levels()
    minutes = Period(floor_to(period.start_ms, MINUTE_MS), ceil_to(period.end_ms, MINUTE_MS))
    columns, present, keys = folder / "samples.db", Present(), Keys(wanted, settings.kubernetes.gpu_resources)
    async with connect(settings.dcgm, sources.prometheus, tell) as client:
        changes, samples = Changes(client, sources.prometheus.match, minutes), SampleReader(client, settings)
        state = KubeState(changes, keys)
        advance = begin("Querying pods and nodes", QUERIED_METRICS)
        await state.find_nodes(advance)
        lead_in_ms = ceil_to(settings.max_sample_gap.ms, MINUTE_MS) + FROZEN_AFTER_MS
        sampled = Period(changes.period.start_ms - lead_in_ms, minutes.end_ms)

        async def read_objects() -> tuple[Machines, Implied]:
            await state.read(advance)
            _check_state(state, client, period)
            await (machines := Machines(state)).read(changes)
            implied = Implied(machines, opencost=sources.opencost)
            if sources.cluster:
                nodes = [event["object"] for event in _events(state.each(NODE), Context(keys))]
                await present.read(settings, nodes, state.namespaces)
            return machines, implied

        # Side by side, since the objects keep this process busy, and the samples the server.
        sampling = begin("Querying GPU samples", sampled.end_ms - sampled.start_ms)
        work: list[Coroutine[None, None, Any]] = [read_objects(), samples.write(columns, sampled, sampling)]
        (machines, implied), _ = await together(work)
        first_ms = _first_sample_ms(samples, client, period)
        machines.find_cards(sampled_series(columns))
        shared = await add_registers(state, machines, keys, client)
        unread = unread_notes(await client.unread(changes.period))
    implied.add_facts()
    context = Context(
        Keys([*wanted, *present.label_keys()], settings.kubernetes.gpu_resources),
        SYSTEM_PRIORITIES | present.priorities,
        has_tolerations=POD.metric_name(TOLERATIONS.name) in state.found,
    )

    notes = [f"Prometheus may have left samples out: {doubt}" for doubt in client.doubts()]
    sampled_ms, watched_ms = floor_to(first_ms, MINUTE_MS), changes.period.start_ms
    if (start_ms := max(sampled_ms, watched_ms)) > period.start_ms:
        lacking = "kube_node_info" if watched_ms > sampled_ms else "GPU samples"
        notes.append(
            f"Prometheus has no {lacking} before {format_time(start_ms)}, so the period starts there. For a "
            "longer one, raise its --storage.tsdb.retention.time, or give the URL of a long-term store."
        )
        period = period._replace(start_ms=start_ms)
    of_pods, of_state, silent = pods_lack(state, context), StateLacks(state, period), silences(state, period)

    observations = Observations(settings.kinds(), settings.kubernetes.gpu_resources)
    events = map(implied.fill, present.complete(_events(state.drain(), context)))
    parsed = Parsed(columns, observations, list(observations.read_events("kube-state-metrics", events)))
    notes += [*unread, *samples_lack(samples, period), *present.notes, *implied.notes(), *shared, *of_pods]
    notes += of_state.notes(matched - present.label_keys() - implied.label_keys, is_completed=bool(present))
    return History(client.name, period, parsed, notes, silent, list(client.warnings))


def _events(lives: Iterable[tuple[Identity, ObjectLife]], context: Context) -> Iterator[Document]:
    for identity, life in lives:
        yield from watch_events(identity, life, context)


def _check_state(state: KubeState, client: Client, period: Period) -> None:
    missing = [name for name in NEEDED if name not in state.found]
    if state.found.isdisjoint(NODE.metric_name(each.name) for each in (ALLOCATABLE, CAPACITY)):
        missing.append(NODE.metric_name(ALLOCATABLE.name))
    if missing and missing != [NEEDED[-1]]:
        raise FallowError(
            f"{client.name} has no {', '.join(missing)} from {period}. They say who held which GPU, and come "
            "from kube-state-metrics 2. Check that it is scraped, and dcgm.prometheus.match. Without it, "
            "`fallow record` can collect a history from now on."
        )
    if not state.gpu_nodes:
        raise FallowError(
            f"{client.name} has no node with GPUs from {period}. "
            "Check kube_node_status_allocatable, and dcgm.prometheus.match."
        )
    if not state.gpu_pods:
        raise FallowError(
            f"{client.name} has no {NEEDED[-1]} for GPUs from {period}. Either no pod asked for "
            "one, or kube-state-metrics is older than 2.0 or does not give that metric."
        )


def _first_sample_ms(samples: SampleReader, client: Client, period: Period) -> int:
    if samples.first_ms is None or samples.first_ms >= period.end_ms or samples.last_ms < period.start_ms:
        raise FallowError(
            f"{client.name} has no DCGM samples from {period}, nor AMD's. They say how hard each GPU worked. "
            "Check that dcgm-exporter is scraped, or AMD's exporter, that DCGM_FI_DEV_GPU_UTIL has a UUID "
            "label, and dcgm.prometheus.match."
        )
    return samples.first_ms
