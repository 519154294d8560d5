"""Simulated lines of AMD's device-metrics-exporter, with the names and labels that its source gives."""

MODES = {"spx": 1, "dpx": 2, "qpx": 4, "cpx": 8}  # an MI300X's partitions
DIES = 8


def device_labels(node, card, holder=None, mode="spx", partition=0, **more):
    namespace, _, pod = (holder or "/").partition("/")
    return {
        "card_model": "102-G30211-0C",
        "container": "main" if pod else "",
        "deployment_mode": "baremetal",
        "gpu_compute_partition_type": mode,
        "gpu_id": str(card * MODES.get(mode, 1) + partition),
        "gpu_memory_partition_type": "nps1",
        "gpu_partition_id": str(partition),
        "hostname": node,
        "job_id": "",
        "namespace": namespace,
        "pod": pod,
        "serial_number": f"69225100{card:04}",
    } | more


def device_series(labels, percent, card_percent=None, watts=140, microjoules=9e13, healthy=1, prefix="amd_"):
    """Names, labels and values. Only the last die works. A card's own figures are on its first partition."""
    is_first = labels["gpu_partition_id"] in ("0", "NA")
    values = {"gpu_health": healthy, "gpu_used_vram": 20_000 if labels["pod"] else 283}
    values |= {"gpu_power_usage": watts * is_first, "gpu_package_power": watts * is_first}
    if is_first:
        card_percent = percent if card_percent is None else card_percent
        values |= {"gpu_gfx_activity": card_percent, "gpu_umc_activity": card_percent // 2}
        values |= {"gpu_energy_consumed": microjoules, "gpu_junction_temperature": 41}
    series = [(prefix + name, labels, value) for name, value in values.items()]
    dies = DIES // MODES.get(labels["gpu_compute_partition_type"], DIES + 1)  # older cards have no such field
    for die in range(dies):
        engine = labels | {"xcc_index": str(die)}
        series.append((f"{prefix}gpu_gfx_busy_instantaneous", engine, percent * (die == dies - 1)))
        series.append((f"{prefix}gpu_vcn_busy_instantaneous", engine, 0))
    return series


def line(name, labels, value, timestamp=""):
    pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
    return f"{name}{{{pairs}}} {value} {timestamp}".rstrip()


def device_lines(labels, percent, timestamp="", **options):
    return [line(*each, timestamp) for each in device_series(labels, percent, **options)]
