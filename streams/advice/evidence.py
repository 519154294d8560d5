"""What each workload's GPUs have done, with its replicas and restarts taken together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from struct import Struct as Packing

from msgspec import Struct

from common.times import DAY_MS, HOUR_MS, MINUTE_MS, floor_to
from schemas.records.activity import PodActivity
from streams.advice.history import NodeLife, Stay
from streams.cluster.registers import Register

_HOUR = Packing(
    "BBB"
)  # minutes with a pod, minutes unmeasured, and the most working cards of a pod that ended
_HOURS_KEPT = 25  # a day, and the part of an hour that ends a replay


class Day(Struct, array_like=True, gc=False):
    start_ms: int
    held_minutes: int = 0  # in which it had any pod
    unmeasured_minutes: int = 0  # hour by hour, of the pod that had most
    levels: tuple[int, ...] = ()
    peak_mib: float = -1
    least_mib: float = -1
    held_hours: int = 0  # a bit for each hour of the day
    worked_hours: int = 0


class Record(Struct, array_like=True):
    since_ms: int
    held_until_ms: int = 0
    worked_ms: int = 0
    working_cards: int = 0  # the most that worked within a day, of any pod that still runs
    point_readings: bool = False
    hours: bytes = b""  # the last ones, oldest first
    days: list[Day] = []
    sizes: tuple[tuple[str, float], ...] = ()  # its pods' GPU models and cards, in the last hour that had any
    resized_ms: int = 0  # when those were last others

    def note_sizes(self, sizes: set[tuple[str, float]], end_ms: int) -> None:
        """Activity on other cards, or on a slice of another size, says nothing of that on these."""
        if sizes and self.sizes and sizes != set(self.sizes):
            self.resized_ms = end_ms
            for day in self.days:
                day.levels = ()
        self.sizes = tuple(sorted(sizes)) or self.sizes

    def last_day(self, now_ms: int) -> tuple[int, int, int]:
        """The three figures of an hour, over the hours that reach into the last day."""
        count = _HOURS_KEPT - (now_ms % HOUR_MS == 0)
        held, unmeasured, working = zip(*_HOUR.iter_unpack(self.hours[-count * _HOUR.size :]), strict=True)
        return sum(held), sum(unmeasured), max(self.working_cards, *working)

    def whole(self) -> Day:
        """All its days as one."""
        whole = Day(self.since_ms)
        for day in self.days:
            whole.held_minutes += day.held_minutes
            whole.unmeasured_minutes += day.unmeasured_minutes
            _add_readings(whole, day.levels, day.peak_mib, day.least_mib)
        return whole


class Evidence(Struct):
    records: Register[Record] = {}  # by workload key

    def close_hour(
        self,
        stays: Iterable[tuple[str, Stay]],
        activities: Mapping[str, PodActivity],
        nodes: Mapping[str, NodeLife],
        start_ms: int,
        end_ms: int,
    ) -> None:
        """`stays` are those that reach into this time, by pod UID."""
        by_workload: dict[str, list[tuple[Stay, PodActivity]]] = defaultdict(list)
        for uid, stay in stays:
            if stay.workload:
                by_workload[stay.workload].append((stay, activities.get(uid) or PodActivity(uid)))
        for key, pods in by_workload.items():
            # Most jobs are over within the hour, and are never remembered.
            if key not in self.records and any(stay.end_ms >= end_ms for stay, _ in pods):
                self.records[key] = Record(max(start_ms, min(stay.start_ms for stay, _ in pods)))
        for key, record in list(self.records.items()):
            _add_hour(record, pods := by_workload.get(key, []), start_ms, end_ms)
            ran = (stay for stay, _ in pods if stay.end_ms > start_ms and stay.node_uid in nodes)
            record.note_sizes({(nodes[stay.node_uid].host.gpu_model, stay.cards) for stay in ran}, end_ms)
            self.records[key] = record
            if end_ms - record.held_until_ms > min(DAY_MS, record.held_until_ms - record.since_ms):
                del self.records[key]

    def forget_before(self, time_ms: int) -> None:
        """Call it in the minute of `close_hour`, which has put each record in again."""
        for record in self.records.values():
            if record.days[0].start_ms + DAY_MS <= time_ms:
                del record.days[0]
                record.since_ms = record.days[0].start_ms


def _add_hour(record: Record, pods: list[tuple[Stay, PodActivity]], start_ms: int, end_ms: int) -> None:
    if not record.days or record.days[-1].start_ms + DAY_MS <= start_ms:
        record.days.append(Day(floor_to(start_ms, DAY_MS)))
    day, hour_bit = record.days[-1], 1 << (start_ms % DAY_MS // HOUR_MS)
    held_ms = unmeasured = ended_working = record.working_cards = 0
    reached_ms = start_ms
    for stay, activity in sorted(pods, key=lambda pod: pod[0].start_ms):
        from_ms = max(start_ms, stay.start_ms)
        until_ms = max(from_ms, min(end_ms, stay.end_ms))
        held_ms += max(0, until_ms - max(from_ms, reached_ms))
        reached_ms = record.held_until_ms = max(reached_ms, until_ms)
        unmeasured = max(unmeasured, (until_ms - from_ms) // MINUTE_MS - activity.measured_minutes)
        record.worked_ms = max(record.worked_ms, activity.worked_ms)
        if stay.end_ms <= end_ms:
            ended_working = max(ended_working, activity.worked_devices)
        else:
            record.working_cards = max(record.working_cards, activity.worked_devices)
        _add_readings(day, activity.levels, activity.peak_mib, activity.least_mib)
    if any(activity.measured_minutes for _, activity in pods):
        record.point_readings = any(activity.point_readings for _, activity in pods)
    day.held_minutes += (held := held_ms // MINUTE_MS)
    day.unmeasured_minutes += unmeasured
    day.held_hours |= hour_bit * (held > 2 * unmeasured)
    day.worked_hours |= hour_bit * (record.worked_ms > start_ms)
    hour = _HOUR.pack(min(held, 255), min(unmeasured, 255), min(ended_working, 255))
    record.hours = (record.hours + hour)[-_HOURS_KEPT * _HOUR.size :]


def _add_readings(day: Day, levels: Iterable[int], peak_mib: float, least_mib: float) -> None:
    day.levels = tuple(map(sum, zip_longest(day.levels, levels, fillvalue=0)))
    day.peak_mib = max(day.peak_mib, peak_mib)
    day.least_mib = min((mib for mib in (day.least_mib, least_mib) if mib >= 0), default=-1)
