"""The fields that devices lack, and what each lack costs."""

from collections.abc import Callable
from typing import NamedTuple

from common.words import counted
from connectors.dcgm.vendors import VENDORS
from connectors.dcgm.vendors.vendor import Vendor
from fallow.doctor.checks import Check, Status, few, ok
from schemas.records.samples import Reading, Signal, Values, sees_compute
from schemas.settings.config import DcgmSettings, Settings
from streams.rules.work import CONTRADICTIONS, Contradiction, Peaks, contradicted

_REMEDIES: dict[Contradiction, str] = {
    "power": "If that lasts, restart the exporter there. Its profiling stops while another profiler runs.",
    "memory": "If that lasts, the card's utilisation is stuck. Drain the node and reset the card.",
}


class SampledDevice(NamedTuple):
    where: str  # its node, if that is known
    vendor: Vendor
    reading: Reading

    @property
    def values(self) -> Values:
        return self.reading.values

    @property
    def is_blind(self) -> bool:
        return not sees_compute(self.values, is_mig=self.reading.is_mig)

    def metric_of(self, signal: Signal) -> str | None:
        return self.vendor.metric_of(signal, is_partition=bool(self.reading.partitions))


class _Lack(NamedTuple):
    name: str
    status: Status
    signals: tuple[Signal, ...]
    cost: str
    matters_for: Callable[[SampledDevice], bool] = lambda _: True


_LACKS = (
    _Lack(
        "activity",
        "fault",
        ("gpu", "graphics"),
        "Nothing else shows compute activity, so their pods' time is unmeasured.",
        lambda device: device.is_blind and not device.reading.is_mig,
    ),
    _Lack(
        "mig",
        "fault",
        ("graphics",),
        "These are MIG instances, for which GPU_UTIL says nothing, so their pods' time is unmeasured.",
        lambda device: device.is_blind and device.reading.is_mig,
    ),
    _Lack(
        "bursts",
        "warning",
        ("graphics",),
        "GPU_UTIL covers at most a second of each interval, so a pod that works in bursts may read as idle. "
        "Servers there are reclaimed only by a rule with trust_point_readings.",
        lambda device: not device.is_blind and "sm" not in device.values,
    ),
    _Lack(
        "requests",
        "warning",
        ("tensor",),
        "One short request in an interval adds too little graphics activity to show, so a server that is "
        "seldom asked may read as idle.",
        lambda device: "graphics" in device.values and "sm" not in device.values,
    ),
    _Lack(
        "video",
        "warning",
        ("encoder", "decoder"),
        "A pod that only encodes or decodes video may read as idle.",
        lambda device: not device.reading.is_mig and "gpu" in device.values,  # not a card under MIG
    ),
    _Lack(
        "energy",
        "warning",
        ("energy_mj",),
        "An exporter that repeats old values is then noticed only by a power reading with decimals.",
    ),
    _Lack(
        "stalled",
        "warning",
        ("tensor", "dram", "power_watts"),
        "A hung job there is never found stalled, and counts as busy.",
        lambda device: bool(device.metric_of("tensor")),
    ),
)


def check_fields(by_key: dict[str, SampledDevice], settings: Settings) -> list[Check]:
    checks = []
    for vendor in VENDORS:
        devices = [device for device in by_key.values() if device.vendor is vendor]
        checks += [check for lack in _LACKS if (check := _check(lack, devices, settings.dcgm))]
        checks += _point_readings(vendor, devices)
    return checks + _scale(list(by_key.values()), settings.dcgm) + _contradictions(by_key, settings) or [
        ok("dcgm.fields", f"No field that Fallow needs is missing on {counted(len(by_key), 'device')}.")
    ]


def _check(lack: _Lack, devices: list[SampledDevice], settings: DcgmSettings) -> Check | None:
    """Of one vendor's devices. A field that its exporter does not have is not asked for."""
    missing = [
        (device, name, signal)
        for signal in lack.signals
        for device in devices
        if signal not in device.values and lack.matters_for(device) and (name := device.metric_of(signal))
    ]
    if not missing:
        return None
    names = {name: signal for _, name, signal in missing}
    lacking = {device.reading.device: device.where for device, _, _ in missing}
    places, vendor = sorted(set(lacking.values())), devices[0].vendor
    advice = [vendor.advice.to_add_fields]
    if any("_PROF_" in name for name in names):
        advice.insert(0, "PROF fields need a data-centre GPU, and SYS_ADMIN for the exporter.")
    if settings.prometheus and settings.prometheus.metrics:
        advice.insert(0, "See that dcgm.prometheus.metrics lists them.")
    return Check(
        f"dcgm.fields.{lack.name}" + (f".{vendor.name.lower()}" if vendor is not VENDORS[0] else ""),
        lack.status,
        f"No {' or '.join(names)} for {len(lacking):,} of {counted(len(devices), 'device')}, "
        f"on {few(places)}. {lack.cost}",
        " ".join(advice),
        "\n".join(vendor.advice.field_row(name, signal) for name, signal in names.items()),
        places,
    )


def _point_readings(vendor: Vendor, devices: list[SampledDevice]) -> list[Check]:
    if not devices or vendor.metric_of("graphics"):
        return []
    places = sorted({device.where for device in devices})
    summary = (
        f"{vendor.name}'s exporter gives only point readings, on {few(places)}. A pod that works in bursts "
        "may read as idle there, and a hung job is never found stalled."
    )
    remedy = "No field would mend that. Servers there are reclaimed only by a rule with trust_point_readings."
    return [Check("dcgm.fields.point-readings", "warning", summary, remedy, subjects=places)]


def _contradictions(devices: dict[str, SampledDevice], settings: Settings) -> list[Check]:
    peaks = {key: Peaks.of([each.values], each.reading.limit_watts) for key, each in devices.items()}
    found = contradicted(peaks, settings.threshold_percent / 100)
    checks = []
    for reason, remedy in _REMEDIES.items():
        if keys := sorted(key for key in found if found[key] == reason):
            places = sorted({devices[key].where for key in keys})
            summary = (
                f"On {few(places)}, {few(keys)} {CONTRADICTIONS[reason]}. "
                "A minute of such readings is unmeasured."
            )
            checks.append(Check(f"dcgm.readings.{reason}", "warning", summary, remedy, subjects=places))
    return checks


def _scale(devices: list[SampledDevice], settings: DcgmSettings) -> list[Check]:
    """DCGM gives whole percents, so fractions that never pass 1 have been rescaled on the way."""
    raw = [device.values["gpu"] * 100 for device in devices if "gpu" in device.values]
    if settings.gpu_util_full_scale != 100 or not any(0 < value < 1 for value in raw) or max(raw) > 1:
        return []
    summary = "DCGM_FI_DEV_GPU_UTIL runs from 0 to 1 here, and not to 100, so busy cards are misread."
    return [Check("dcgm.fields.scale", "fault", summary, "In the config:", "dcgm:\n  gpu_util_full_scale: 1")]
