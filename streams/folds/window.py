"""A pod's last few minutes, and the finding that they support."""

from collections.abc import Iterable

from msgspec import Struct, field

from schemas.events import Evidence, Finding, GpuEvidence
from schemas.lifecycle import Rules
from schemas.samples import Signal
from schemas.times import MINUTE_MS
from streams.folds.attribution import Track

STALLED_UNDER = 0.01  # of tensor and memory activity
# Means are summed in whole numbers, so that one exactly at the threshold is never just under it.
ACTIVITY_SCALE = 10**12


class DeviceMinute(Struct, array_like=True, gc=False):
    peak: float
    activity_ms: int  # activity, in parts of ACTIVITY_SCALE, times milliseconds
    spinning: bool  # busy, with tensor cores and memory at rest
    power_watts: float | None
    memory_mib: float | None


class Window(Struct):
    """Consecutive minutes in which all of a pod's devices were measured throughout."""

    devices: dict[str, list[DeviceMinute]] = field(default_factory=dict)
    peak_power_watts: float = 0.0  # of any of its devices, over the pod's life

    def add(self, tracks: list[Track], start_ms: int, rules: Rules) -> None:
        minutes = {track.device: [_summarise(track, rules)] for track in tracks}
        is_measured = all(track.measured_ms(start_ms, start_ms + MINUTE_MS) == MINUTE_MS for track in tracks)
        self.take(minutes, tracks, rules, is_measured=is_measured)

    def take(
        self, minutes: dict[str, list[DeviceMinute]], tracks: list[Track], rules: Rules, *, is_measured: bool
    ) -> None:
        """`minutes` sum up the tracks by device, for one minute or for several that were measured alike."""
        watts = [minute.power_watts or 0.0 for own in minutes.values() for minute in own]
        self.peak_power_watts = max([self.peak_power_watts, *watts])
        if not is_measured:
            minutes = {}
        # What held for every card that a replica could be on holds for the one that now names it.
        if len(minutes) == len(tracks) == 1 and list(self.devices) == [tracks[0].resource]:
            self.devices = {tracks[0].device: self.devices[tracks[0].resource]}
        if minutes.keys() != self.devices.keys():
            self.devices = {device: [] for device in sorted(minutes)}
        for device, own in minutes.items():
            self.devices[device] += own
            del self.devices[device][: -rules.window_minutes]

    def is_whole(self, rules: Rules) -> bool:
        return any(len(minutes) == rules.window_minutes for minutes in self.devices.values())

    def finding(self, rules: Rules) -> Finding | None:
        if not self.is_whole(rules):
            return None
        everything = [minute for minutes in self.devices.values() for minute in minutes]
        if all(minute.peak < rules.threshold for minute in everything):
            return "idle"
        enough = enough_activity_ms(rules.threshold, rules.window_minutes)
        if any(sum(minute.activity_ms for minute in minutes) < enough for minutes in self.devices.values()):
            return "underused"
        if all(m.spinning and (m.power_watts or 0.0) < self.peak_power_watts / 2 for m in everything):
            return "stalled"
        return None

    def evidence(self, rules: Rules) -> Evidence:
        full = ACTIVITY_SCALE * rules.window_minutes * MINUTE_MS
        devices = [
            GpuEvidence(
                device=device,
                peak_percent=_percent(max(minute.peak for minute in minutes)),
                mean_percent=_percent(sum(minute.activity_ms for minute in minutes) / full),
                peak_memory_mib=_highest(minute.memory_mib for minute in minutes),
                peak_power_watts=_highest(minute.power_watts for minute in minutes),
            )
            for device, minutes in self.devices.items()
        ]
        return Evidence(rules.window_minutes, _percent(rules.threshold), devices)


def enough_activity_ms(threshold: float, window_minutes: int) -> int:
    """A device with less than this in a window is underused."""
    return round(threshold * ACTIVITY_SCALE) * window_minutes * MINUTE_MS


def _summarise(track: Track, rules: Rules) -> DeviceMinute:
    def highest(signal: Signal) -> float | None:
        return _highest([span.values.get(signal) for span in track.spans])

    peak = track.peak
    spinning = peak >= rules.threshold and all(
        span.values.get("tensor", 1.0) < STALLED_UNDER
        and span.values.get("dram", 1.0) < STALLED_UNDER
        and "power_watts" in span.values
        for span in track.spans
    )
    activity_ms = sum([round(s.activity * ACTIVITY_SCALE) * (s.end_ms - s.start_ms) for s in track.spans])
    return DeviceMinute(peak, activity_ms, spinning, highest("power_watts"), highest("memory_mib"))


def _highest(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return max(present) if present else None


def _percent(ratio: float) -> float:
    return round(ratio * 100, 6)
