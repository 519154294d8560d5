"""One node's state, and a minute of it sample by sample: from spans to tracks, books and findings."""

from msgspec import Struct, field

from common.times import HOUR_MS, MINUTE_MS, ceil_to, floor_to
from schemas.records.activity import NodeActivity, PodActivity
from schemas.records.fleet import FindingRecord, FleetRecord, NodeReport
from schemas.records.lifecycle import Rules
from schemas.records.samples import Scrape
from streams.folds.node import findings, gpu_states, unrequested
from streams.folds.node.attribution import Attribution, Track
from streams.folds.node.devices import Device, LastScrape, Spans, measure, still_shown
from streams.folds.node.fast.steady_exporter import SteadyExporter
from streams.folds.node.fast.steady_node import SteadyNode
from streams.folds.node.minute_summary import MinuteSummary, summarise
from streams.folds.node.occupancy import Holding, NodeChange, Occupancy, Stretch
from streams.folds.node.open_hour import Books
from streams.folds.node.reporter import Reporter
from streams.folds.node.shared_devices import sharers_of
from streams.folds.node.usage import UsageMeter, UsageWeights
from streams.rules.work import WORKED


class NodeState(Struct, dict=True):
    occupancy: Occupancy = field(default_factory=Occupancy)
    sensed: dict[str, Device] | LastScrape = field(default_factory=dict)  # read it through `devices`
    books: Books | None = None
    asleep_since_ms: int = 0
    tally_repeats: bool = field(name="is_steady", default=False)  # each hour, until the node wakes
    ended: list[PodActivity] = []  # of the pods that have ended in the open hour
    reporter: Reporter = field(default_factory=Reporter)

    def __post_init__(self) -> None:
        # These are not fields, so not in a checkpoint.
        self.steady_exporter: SteadyExporter | None = None
        self.steady_node: SteadyNode | None = None

    @property
    def devices(self) -> dict[str, Device]:
        if isinstance(self.sensed, LastScrape):
            self.sensed = self.sensed.devices()
        return self.sensed

    def is_empty(self) -> bool:
        return not (self.occupancy.machine or self.occupancy.holdings or self.sensed or self.books)

    def read(
        self,
        exporter: SteadyExporter,
        scrapes: list[Scrape],
        *,
        has_moved: bool,
        pulses: list[float] | None = None,
    ) -> None:
        """Leaves the devices as `measure` would. If every pulse kept moving, the last scrape says all.

        With the last `pulses`, the devices are spelled out at once.
        """
        exporter.note_scrape(scrapes[-1])
        if not has_moved or exporter.has_lost_pulse:
            for scrape in scrapes:
                for reading in scrape.readings():
                    self.devices[reading.device].take(scrape.time_ms, reading)
            exporter.note_pulses(self.devices)
        elif pulses is None:
            self.sensed = exporter.last
        elif isinstance(self.sensed, LastScrape):
            self.sensed = exporter.devices(pulses)
        else:
            self.sensed |= exporter.devices(pulses)

    def measure(self, scrapes: list[Scrape], start_ms: int, rules: Rules) -> Spans:
        """Sample by sample."""
        self.steady_exporter = None
        return measure(self.devices, scrapes, start_ms, rules)

    def hour(self, start_ms: int) -> Books:
        """The open hour's books, which begin at that time if there are none."""
        self.books = self.books or Books(start_ms)
        return self.books

    def book_minute(
        self,
        spans: Spans,
        changes: list[NodeChange],
        start_ms: int,
        end_ms: int,
        rules: Rules,
        meter: UsageMeter | None,
    ) -> dict[str, list[Track]]:
        """Also books any sleep before it. Only a replay's last minute may end early."""
        self.steady_node = None
        # Any hour before the open one was a repeat.
        if (since_ms := max(self.asleep_since_ms, floor_to(start_ms, HOUR_MS))) < start_ms:
            stretches, tracks = self._unmeasured(since_ms, start_ms, rules)
            for stretch in stretches:
                gpu_states.book(self.hour(stretch.start_ms), stretch, tracks, rules)
        machine = self.occupancy.machine
        was_guess = machine is not None and machine.node.is_guess
        stretches = self.occupancy.walk(changes, start_ms, end_ms, still_shown(self.devices, start_ms, rules))
        tracks = self.occupancy.tracks(stretches, Attribution(self.devices, spans, rules))
        for stretch in stretches:
            hour = self.hour(stretch.start_ms)
            if meter and stretch.end_ms == end_ms:
                hour.absorb(books := gpu_states.books_of(stretch, tracks, rules), stretch.start_ms, end_ms)
                weights = UsageWeights(stretch, books, tracks, {key: self.devices[key] for key in spans})
                meter.read(weights, _summaries(spans, weights.tracks))
            else:
                gpu_states.book(hour, stretch, tracks, rules)
        if not (stretches and self.books):
            return tracks
        if not stretches[-1].node.is_guess and (was_guess or any(each.node.is_guess for each in stretches)):
            self.books = self.books.restated(stretches[-1].node)
        left = unrequested.unclaimed(spans, stretches, tracks)
        if left.devices or self.reporter.unrequested_until_ms:
            self.reporter.note_work(left, spans, self.occupancy.last_left_ms(end_ms), end_ms, rules)
        return tracks

    def report(self, name: str, start_ms: int, rules: Rules) -> list[NodeReport]:
        shown = still_shown(self.devices, start_ms, rules)
        return self.reporter.report(name, self.occupancy.machine, shown, start_ms)

    def close_hour(self, name: str, start_ms: int, end_ms: int, rules: Rules) -> list[NodeActivity]:
        """`start_ms` starts the deciding minute."""
        pods, self.ended = self.ended, []
        for holding in self.occupancy.holdings.values():
            pods += _activity(holding, end_ms, rules)
        return [NodeActivity(time_ms=start_ms, node=name, pods=pods)] if pods else []

    def meter_asleep(self, meter: UsageMeter, start_ms: int, rules: Rules) -> None:
        """The node sleeps on, and what its pods hold is unmeasured."""
        stretches, tracks = self._unmeasured(start_ms, start_ms + MINUTE_MS, rules)
        for stretch in stretches[-1:]:
            meter.read(UsageWeights(stretch, gpu_states.books_of(stretch, tracks, rules), tracks, {}), {})

    def due_ms(self, rules: Rules) -> int:
        """With no device, no window fills and no finding opens. It has only to end things, and to tally."""
        from_ms = self.asleep_since_ms
        if self.sensed or self.reporter.unrequested_until_ms:
            return from_ms
        due_ms = self.occupancy.next_ending_minute_ms()
        if not self.tally_repeats and (self.books or self.occupancy.machine):
            into_ms = from_ms % HOUR_MS
            tally_ms = min(ceil_to(into_ms + 1, rules.provisional_minutes * MINUTE_MS or HOUR_MS), HOUR_MS)
            due_ms = min(due_ms, from_ms - into_ms + tally_ms - MINUTE_MS)
        return due_ms

    def sleeps_all_hour(self, start_ms: int) -> bool:
        """Whether this minute, which has no record of the node, ends an hour in which nothing happened."""
        end_ms = start_ms + MINUTE_MS
        return (
            end_ms % HOUR_MS == 0
            and self.asleep_since_ms <= end_ms - HOUR_MS
            and self.occupancy.machine is not None
            and self.occupancy.next_end_ms() >= end_ms
        )

    def decide(
        self,
        tracks: dict[str, list[Track]],
        start_ms: int,
        cluster_rules: Rules,
        in_force_ms: dict[str, int],
    ) -> list[FleetRecord]:
        """Moves each pod's window on, under the rule that applies to it, and forgets what has ended."""
        end_ms, occupancy = start_ms + MINUTE_MS, self.occupancy
        holdings = list(occupancy.holdings.items())
        assigned = occupancy.close_minute(start_ms, in_force_ms)
        machine, events = occupancy.machine, []
        sharers = sharers_of([each.pod for each in occupancy.holdings.values()])
        for uid, holding in holdings:
            own, rules = tracks.get(uid, []), holding.applied_rule.applied_to(cluster_rules)
            # Labels can outlive a pod, so one that is only presumed to be there is never found idle.
            holding.window.add([] if holding.estimated else own, end_ms, rules)
            if uid not in occupancy.holdings:
                self.ended += _activity(holding, end_ms, cluster_rules)
            if machine is None or uid not in occupancy.holdings:
                events += findings.close(holding, "gone", end_ms, rules)
            elif not holding.estimated:
                worked = any(track.summary.marks & WORKED for track in own)
                events += findings.decide(holding, machine.node, sharers, worked, end_ms, rules, self.devices)
        return [*assigned, *(FindingRecord(time_ms=start_ms, event=event) for event in events)]

    def _unmeasured(
        self, start_ms: int, end_ms: int, rules: Rules
    ) -> tuple[list[Stretch], dict[str, list[Track]]]:
        stretches = self.occupancy.walk([], start_ms, end_ms)
        return stretches, self.occupancy.tracks(stretches, Attribution({}, {}, rules))


def _activity(holding: Holding, end_ms: int, rules: Rules) -> list[PodActivity]:
    holding.window.sum_up(end_ms, end_ms, holding.applied_rule.applied_to(rules))
    return list(filter(None, [holding.window.hour.close(holding.pod.uid, end_ms)]))


def _summaries(spans: Spans, tracks: list[Track]) -> dict[str, MinuteSummary]:
    """By device. Most are the whole of some track, which has its summary already."""
    known = {track.device: track.summary for track in tracks if track.spans == spans.get(track.device)}
    return {key: known.get(key) or summarise(own) for key, own in spans.items()}
