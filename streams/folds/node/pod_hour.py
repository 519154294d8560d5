"""Sums up a pod's hour for advice, from the minutes that pass through its window."""

from collections.abc import Mapping, Sequence
from functools import reduce
from math import ceil
from operator import or_
from typing import Protocol

from msgspec import Struct, field

from common.times import DAY_MS, MINUTE_MS
from schemas.records.activity import LEVEL_STEPS, LEVELS, PodActivity
from schemas.records.scheduling import is_gpu
from streams.rules.work import ABSENT, WORKED, has_only_point_readings

_ALL_DEVICES = 10**6
_LEVEL_OF = LEVEL_STEPS * (1 - 1e-12)  # so that a reading exactly at a step is not rounded up past it


class Minutes(Protocol):
    """One device's, oldest first."""

    @property
    def peak(self) -> Sequence[float]: ...
    @property
    def marks(self) -> Sequence[int]: ...
    @property
    def memory_mib(self) -> Sequence[float]: ...


class PodHour(Struct, array_like=True):
    until_ms: int = 0  # the window's minutes before this are in it
    minutes: int = 0
    busy_millis: int = 0  # thousandths of a minute. Whole numbers add up alike however they are batched.
    levels: bytearray = field(default_factory=bytearray)
    peak_mib: float = ABSENT
    least_mib: float = ABSENT
    point_readings: bool = False
    worked_ms: dict[str, int] = {}  # by device, over the pod's life

    def add(self, devices: Mapping[str, Minutes], end_ms: int, threshold: float) -> None:
        """The same minutes of each device, all measured throughout."""
        for device, own in devices.items():
            self.busy_millis += 1000 // len(devices) * sum([peak >= threshold for peak in own.peak])
            marks = reduce(or_, own.marks)
            self.point_readings = self.point_readings or has_only_point_readings(marks)
            if marks & WORKED:
                self.note_work(device, own.marks, end_ms)
        self.minutes += len(own.peak)
        if len(devices) == 1:
            levels = self.levels = self.levels or bytearray(LEVELS)
            for peak in own.peak:
                levels[ceil(peak * _LEVEL_OF) if peak * LEVEL_STEPS < LEVELS - 1 else -1] += 1
            if read := [mib for mib in own.memory_mib if mib >= 0]:
                self.peak_mib = max(self.peak_mib, *read)
                self.least_mib = min(read if self.least_mib < 0 else [self.least_mib, *read])

    def note_work(self, device: str, marks: Sequence[int], end_ms: int) -> None:
        """Work counts also in a minute that was not measured throughout."""
        for back, own in enumerate(reversed(marks)):
            if own & WORKED:
                self.worked_ms[device] = max(self.worked_ms.get(device, 0), end_ms - back * MINUTE_MS)
                return

    def close(self, uid: str, end_ms: int) -> PodActivity | None:
        """Starts the next hour. None if there is nothing to say of this one."""
        worked_ms = max(self.worked_ms.values(), default=0)
        self.worked_ms = {key: ms for key, ms in self.worked_ms.items() if end_ms < ms + DAY_MS}
        activity = PodActivity(
            uid,
            self.minutes,
            self.busy_millis / 1000,
            worked_ms,
            # A resource's name stands for devices that no label tells apart.
            _ALL_DEVICES if any(map(is_gpu, self.worked_ms)) else len(self.worked_ms),
            bytes(self.levels).rstrip(b"\0"),
            self.peak_mib,
            self.least_mib,
            self.point_readings,
        )
        self.minutes, self.busy_millis, self.levels = 0, 0, bytearray()
        self.peak_mib, self.least_mib, self.point_readings = ABSENT, ABSENT, False
        return activity if activity.measured_minutes or self.worked_ms else None
