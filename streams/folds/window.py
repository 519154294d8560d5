"""A pod's last few minutes, and the finding that they support."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from schemas.columns import Floats
from schemas.events import Evidence, Finding, GpuEvidence
from schemas.lifecycle import Rules
from schemas.times import MINUTE_MS
from streams.folds.attribution import Track
from streams.folds.gist import ACTIVITY_SCALE, Gist, Gists

# Minutes are kept packed. As objects they would be most of a worker's memory, and of a checkpoint's cost.
_PACKED = struct.Struct("<dq?dd")
_ROW = np.dtype("<f8,<i8,?,<f8,<f8")
MINUTE_BYTES = _PACKED.size


class DeviceMinutes(NamedTuple):
    """Oldest first."""

    peak: Sequence[float]
    activity_ms: Sequence[int]  # activity, in parts of ACTIVITY_SCALE, times milliseconds
    spinning: Sequence[bool]  # busy, with tensor cores and memory at rest
    power_watts: Sequence[float]  # the peak, or ABSENT
    memory_mib: Sequence[float]  # likewise


def pack(gists: Gists, threshold: float | Floats) -> bytes:
    spinning = gists.is_at_rest & (gists.peak >= threshold)
    columns = [gists.peak, gists.activity_ms, spinning, gists.peak_power_watts, gists.peak_memory_mib]
    return np.rec.fromarrays(columns, dtype=_ROW).tobytes()


def unpack(packed: bytes | bytearray) -> DeviceMinutes:
    """Of one minute or more."""
    flat = _packed_minutes(len(packed) // MINUTE_BYTES).unpack(packed)
    return DeviceMinutes(flat[0::5], flat[1::5], flat[2::5], flat[3::5], flat[4::5])


@lru_cache(maxsize=64)
def _packed_minutes(count: int) -> struct.Struct:
    return struct.Struct("<" + _PACKED.format[1:] * count)


class Window(Struct):
    """Consecutive minutes in which all of a pod's devices were measured throughout."""

    devices: dict[str, bytearray] = field(default_factory=dict)
    peak_power_watts: float = 0.0  # of any of its devices, over the pod's life

    def add(self, tracks: list[Track], rules: Rules) -> None:
        minutes = {track.device: _pack_one(track.gist, rules) for track in tracks}
        is_measured = all(each.gist.measured_ms == MINUTE_MS for each in tracks)
        self.take(minutes, tracks, rules, is_measured=is_measured)

    def take(
        self, minutes: dict[str, bytes], tracks: list[Track], rules: Rules, *, is_measured: bool
    ) -> None:
        """`minutes` sum up the tracks by device, for one minute or for several that were measured alike."""
        if minutes:
            self.peak_power_watts = max(
                self.peak_power_watts, *unpack(b"".join(minutes.values())).power_watts
            )
        self.follow(tracks if is_measured else [])
        for device, kept in self.devices.items():
            kept += minutes[device]
            del kept[: -rules.window_minutes * MINUTE_BYTES]

    def follow(self, tracks: list[Track]) -> None:
        """Starts anew, unless these are the devices that it has."""
        # What held for every card that a replica could be on holds for the one that now names it.
        if len(tracks) == 1 and list(self.devices) == [tracks[0].resource]:
            self.devices = {tracks[0].device: self.devices[tracks[0].resource]}
        if (devices := {track.device for track in tracks}) != self.devices.keys():
            self.devices = {device: bytearray() for device in sorted(devices)}

    def is_whole(self, rules: Rules) -> bool:
        """Every device has as many minutes as any other."""
        return len(next(iter(self.devices.values()), b"")) == rules.window_minutes * MINUTE_BYTES

    def finding(self, rules: Rules) -> Finding | None:
        if not self.is_whole(rules):
            return None
        devices = list(map(unpack, self.devices.values()))
        if all(max(each.peak) < rules.threshold for each in devices):
            return "idle"
        enough = enough_activity_ms(rules.threshold, rules.window_minutes)
        if any(sum(each.activity_ms) < enough for each in devices):
            return "underused"
        if all(all(each.spinning) and max(each.power_watts) < self.peak_power_watts / 2 for each in devices):
            return "stalled"
        return None

    def evidence(self, rules: Rules) -> Evidence:
        full = ACTIVITY_SCALE * rules.window_minutes * MINUTE_MS
        devices = [
            GpuEvidence(
                device=device,
                peak_percent=_percent(max(minutes.peak)),
                mean_percent=_percent(sum(minutes.activity_ms) / full),
                peak_memory_mib=highest(minutes.memory_mib),
                peak_power_watts=highest(minutes.power_watts),
            )
            for device, minutes in zip(self.devices, map(unpack, self.devices.values()), strict=True)
        ]
        return Evidence(rules.window_minutes, _percent(rules.threshold), devices)


def enough_activity_ms(threshold: float, window_minutes: int) -> int:
    """A device with less than this in a window is underused."""
    return round(threshold * ACTIVITY_SCALE) * window_minutes * MINUTE_MS


def highest(values: Sequence[float]) -> float | None:
    return peak if (peak := max(values)) >= 0 else None


def _pack_one(gist: Gist, rules: Rules) -> bytes:
    spinning = gist.is_at_rest and gist.peak >= rules.threshold
    return _PACKED.pack(gist.peak, gist.activity_ms, spinning, gist.peak_power_watts, gist.peak_memory_mib)


def _percent(ratio: float) -> float:
    return round(ratio * 100, 6)
