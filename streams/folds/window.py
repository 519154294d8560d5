"""A pod's last few minutes, and the finding that they support."""

from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct, field

from schemas.events import Evidence, Finding, GpuEvidence
from schemas.lifecycle import Rules
from schemas.times import MINUTE_MS
from streams.folds.attribution import Track
from streams.folds.gist import ACTIVITY_SCALE, Gist

_PEAK, _ACTIVITY_MS = attrgetter("peak"), attrgetter("activity_ms")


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

    def add(self, tracks: list[Track], rules: Rules) -> None:
        minutes = {track.device: [_minute_of(track.gist, rules)] for track in tracks}
        self.take(
            minutes, tracks, rules, is_measured=all(each.gist.measured_ms == MINUTE_MS for each in tracks)
        )

    def take(
        self, minutes: dict[str, list[DeviceMinute]], tracks: list[Track], rules: Rules, *, is_measured: bool
    ) -> None:
        """`minutes` sum up the tracks by device, for one minute or for several that were measured alike."""
        watts = [minute.power_watts or 0.0 for own in minutes.values() for minute in own]
        self.peak_power_watts = max([self.peak_power_watts, *watts])
        self.follow(tracks if is_measured else [])
        for device, kept in self.devices.items():
            kept += minutes[device]
            del kept[: -rules.window_minutes]

    def follow(self, tracks: list[Track]) -> None:
        """Starts anew, unless these are the devices that it has."""
        # What held for every card that a replica could be on holds for the one that now names it.
        if len(tracks) == 1 and list(self.devices) == [tracks[0].resource]:
            self.devices = {tracks[0].device: self.devices[tracks[0].resource]}
        if (devices := {track.device for track in tracks}) != self.devices.keys():
            self.devices = {device: [] for device in sorted(devices)}

    def is_whole(self, rules: Rules) -> bool:
        """Every device has as many minutes as any other."""
        return len(next(iter(self.devices.values()), ())) == rules.window_minutes

    def finding(self, rules: Rules) -> Finding | None:
        if not self.is_whole(rules):
            return None
        enough = enough_activity_ms(rules.threshold, rules.window_minutes)
        is_quiet, is_underused, is_spinning = True, False, True
        for minutes in self.devices.values():
            # For most devices that work, the last minute alone settles all three.
            last = minutes[-1]
            if is_quiet:
                is_quiet = last.peak < rules.threshold and max(map(_PEAK, minutes)) < rules.threshold
            if last.activity_ms < enough and not is_underused:
                is_underused = sum(map(_ACTIVITY_MS, minutes)) < enough
            if is_spinning:
                is_spinning = last.spinning and all(map(self._is_stalled, minutes))
        return "idle" if is_quiet else "underused" if is_underused else "stalled" if is_spinning else None

    def _is_stalled(self, minute: DeviceMinute) -> bool:
        return minute.spinning and (minute.power_watts or 0.0) < self.peak_power_watts / 2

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


def _minute_of(gist: Gist, rules: Rules) -> DeviceMinute:
    watts, mib = gist.peak_power_watts, gist.peak_memory_mib
    spinning = gist.is_at_rest and gist.peak >= rules.threshold
    return DeviceMinute(
        gist.peak, gist.activity_ms, spinning, watts if watts >= 0 else None, mib if mib >= 0 else None
    )


def _highest(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return max(present) if present else None


def _percent(ratio: float) -> float:
    return round(ratio * 100, 6)
