"""Runs the real `fallow run` against a simulated cluster, in real time: `python -m benchmarks.live`.

`together` has every role in one process, once on Kafka and once with no broker, beside Prometheus and
VictoriaMetrics. All scrape the same exporters.
`apart` has a process for each role, two DCGM shards and two workers, and ends by killing a worker.
docs/performance.md says how each figure is taken.
"""

import argparse
import statistics
from collections import defaultdict

from benchmarks.live.peers import PEERS
from benchmarks.live.rig import BROKER, rigged
from benchmarks.live.timeline import Timeline, minute_ends_ms
from common.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, ceil_to, floor_to
from connectors.clock import now_ms
from fallow.storage import topic_specs
from tests.support.command import eventually

WINDOW_MINUTES = 2  # with the default of 10, a short run would be over before its first finding
# Counted this far into a minute, when that minute's scrapes and the last one's folds and bookings are done.
_TALLY_AT_MS = 55 * SECOND_MS
_KILL_BEFORE_MS = 200  # before a minute ends, so that the partitions have something to produce at once
_ON_KAFKA, _NO_BROKER = "Fallow on Kafka", "Fallow with no broker"
_APART = {
    "kubernetes": ["kubernetes"],
    "dcgm 0/2": ["dcgm", "--shard", "0/2"],
    "dcgm 1/2": ["dcgm", "--shard", "1/2"],
    "worker 1": ["worker"],
    "worker 2": ["worker"],
    "ledger": ["ledger"],
    "reaper": ["reaper"],
    "dashboard": ["dashboard"],
}


def stages_of(rig, name):
    lags = (each for each in rig.monitor(name).samples() if each.name == "fallow_stage_lag_seconds")
    return {(each.labels["stage"], int(each.labels["partition"])): each.value for each in lags}


def wait_until_decided(rig, end_ms):
    """Asks seldom, so that asking costs the workers little."""

    def is_decided():
        rig.sleep_until(now_ms() + 5 * SECOND_MS)
        lags = [stages_of(rig, name).get(("fleet", 0)) for name in rig.fallow if name != _NO_BROKER]
        return any(lag is not None and now_ms() - lag * 1000 > end_ms - MINUTE_MS / 2 for lag in lags)

    eventually(is_decided, "the workers to catch up", 600)


def measure(rig, minutes):
    """Two tallies, that many minutes apart, once the burst of first findings is over."""
    began_ms = now_ms()
    rig.wait_until_ready()
    print(f"Every role was ready after {(now_ms() - began_ms) / 1000:.0f} s.", flush=True)
    first_round_ms = ceil_to(now_ms(), rig.interval.ms)
    from_ms = ceil_to(first_round_ms, MINUTE_MS) + WINDOW_MINUTES * MINUTE_MS + _TALLY_AT_MS
    rig.sleep_until(from_ms)
    first = rig.tally()
    rig.sleep_until(from_ms + minutes * MINUTE_MS)
    return first, rig.tally()


def kill_a_worker(rig):
    """The one that has the fleet fold. Returns when, the minute that was about to end, and its partitions."""
    workers = {name: stages_of(rig, name) for name in rig.fallow if name.startswith("worker")}
    (victim,) = (name for name, stages in workers.items() if ("fleet", 0) in stages)
    partitions = {partition for stage, partition in workers[victim] if stage == "node"}
    print(f"{victim} has the fleet fold.")
    end_ms = ceil_to(now_ms() + SECOND_MS, MINUTE_MS)
    rig.sleep_until(end_ms - _KILL_BEFORE_MS)
    rig.fallow.pop(victim).kill()
    killed_ms = now_ms()
    return killed_ms, end_ms, partitions


def show_costs(first, last):
    seconds = (last.time_ms - first.time_ms) / 1000
    cpu = {name: usage.cpu_seconds - first.usages[name].cpu_seconds for name, usage in last.usages.items()}
    print(f"\n{'Over ' + format(seconds, '.0f') + ' s':<26}  CPU-s  of a core  MB at first  at last     peak")
    for name, usage in last.usages.items():
        memory = f"{first.usages[name].resident_mb:13,.0f}{usage.resident_mb:9,.0f}{usage.peak_mb:9,.0f}"
        print(f"{name:<26}{cpu[name]:7.1f}{cpu[name] / seconds:11.1%}{memory}")
    print(f"{'All of these':<26}{sum(cpu.values()):7.1f}{sum(cpu.values()) / seconds:11.1%}\n")


def show_rates(rig, gpus, first, last):
    """Of each way to watch the fleet, with all the processes that it needs."""
    ways = {name: [name] for name in (*rig.peers, *rig.fallow.keys() & {_NO_BROKER})}
    if rig.on_kafka:
        roles = [name for name in last.usages if name in (*_APART, _ON_KAFKA)]
        ways |= {"Fallow, without its broker": roles, "Fallow, with its broker": [*roles, BROKER]}
    due, rates, peaks_mb = gpus * (last.time_ms - first.time_ms) / rig.interval.ms, {}, {}
    for way, names in ways.items():
        cpu_seconds = sum(last.usages[name].cpu_seconds - first.usages[name].cpu_seconds for name in names)
        samples = sum(last.gpu_samples[name] - first.gpu_samples[name] for name in names)
        rates[way], peaks_mb[way] = samples / cpu_seconds, sum(last.usages[name].peak_mb for name in names)
        idle = f", and finds {rig.idle_cards[way]:,} idle cards" if way in rig.peers else ""
        print(f"{way}: {rates[way]:,.0f} GPU samples per CPU-second. It scraped {samples / due:.1%}{idle}.")
    if rig.peers:
        fastest, smallest = max(rig.peers, key=rates.get), min(rig.peers, key=peaks_mb.get)
        for way in (each for each in ways if each not in rig.peers):
            print(
                f"{way}: {rates[way] / rates[fastest]:.2f} times the rate of {fastest}, "
                f"and {peaks_mb[way] / peaks_mb[smallest]:.2f} times the peak memory of {smallest}"
            )


def show_topics(settings, gpus, first, last):
    print("\nBytes on the broker's disk for each GPU-hour, compressed and with one replica")
    gpu_hours, written = gpus * (last.time_ms - first.time_ms) / HOUR_MS, last.topic_bytes - first.topic_bytes
    groups = defaultdict(dict)
    for spec in topic_specs(settings):
        kept = f"{spec.retention_ms / DAY_MS:.2g} days" if spec.retention_ms else "for good"
        if size_bytes := written[spec.name]:
            name = settings.topics().short_name(spec.name)
            groups["checkpoints" if spec.checkpoints else kept][name] = size_bytes / gpu_hours
    for kept, sizes in groups.items():
        each = ", ".join(f"{name} {size:,.0f}" for name, size in sizes.items())
        print(f"  {kept:<12}{sum(sizes.values()):8,.0f}   {each}")


def show_work(deployment):
    """A pipeline that dropped its samples would be cheap, so this shows what became of them."""
    booked = deployment.booked_gpu_seconds()
    assert booked.get("busy"), f"the ledger holds {booked}"
    shares = ", ".join(f"{state} {seconds / sum(booked.values()):.1%}" for state, seconds in booked.items())
    name, hours = deployment.config.parent.name, sum(booked.values()) / 3600
    print(f"\nThe {name} ledger holds {hours:,.0f} GPU-hours, with the start-up: {shares}")


def show_times(settings, timeline, first, last):
    ends_ms = minute_ends_ms(first.time_ms, last.time_ms)
    lags = [(timeline.passed_ms([settings.topics().relay], ms) - ms) / 1000 for ms in ends_ms]
    print("Seconds from each minute's end until it was decided:", ", ".join(f"{each:.2f}" for each in lags))
    latencies_ms = timeline.event_latencies_ms(first.time_ms, last.time_ms)
    assert len(latencies_ms) > 1, "too few findings to time"
    cuts = statistics.quantiles(latencies_ms, n=100, method="inclusive")
    print(
        f"From the last input to the event, for {len(latencies_ms):,} events in {len(ends_ms)} minutes: "
        f"median {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms, slowest {max(latencies_ms)} ms"
    )
    print(f"The largest message has {timeline.largest_message_bytes / 1000:,.0f} kB before compression")


def show_takeover(settings, timeline, killed_ms, end_ms, partitions):
    topics = settings.topics()
    nodes_ms, fleet_ms = (
        timeline.passed_ms([topics.fleet], end_ms, partitions) - killed_ms,
        timeline.passed_ms([topics.relay], end_ms) - killed_ms,
    )
    print(
        f"After kill -9 of a worker, its {len(partitions)} node partitions had produced the next minute in "
        f"{nodes_ms / 1000:.1f} s, and its fleet fold in {fleet_ms / 1000:.1f} s. "
        f"kafka.session_timeout is {settings.kafka.session_timeout.seconds:.0f} s of that."
    )


def start(rig, layout, without):
    if layout == "apart":
        rig.start_broker()
        for name, arguments in _APART.items():
            rig.start_fallow(name, rig.on_kafka, "--role", *arguments)
        return
    for peer in PEERS:
        if peer.name not in without:
            rig.start_peer(peer)
    if "kafka" not in without:
        rig.start_broker()
        rig.start_fallow(_ON_KAFKA, rig.on_kafka)
    if "no-broker" not in without:
        rig.start_fallow(_NO_BROKER, rig.no_broker)


def run(rig, layout, gpus, minutes):
    first, last = measure(rig, minutes)
    takeover = kill_a_worker(rig) if layout == "apart" else None
    show_costs(first, last)
    show_rates(rig, gpus, first, last)
    if _NO_BROKER in rig.fallow:
        show_work(rig.no_broker)
    if rig.on_kafka:
        settings = rig.on_kafka.settings
        show_work(rig.on_kafka)
        show_topics(settings, gpus, first, last)
        wait_until_decided(rig, takeover[1] if takeover else floor_to(last.time_ms, MINUTE_MS))
        timeline = Timeline(settings)
        show_times(settings, timeline, first, last)
        if takeover:
            show_takeover(settings, timeline, *takeover)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=["together", "apart"])
    parser.add_argument("--gpus", type=int, default=10_000)
    # Each divides an hour, so that the open hour is booked exactly once in that time.
    parser.add_argument("--minutes", type=int, default=10, choices=[1, 2, 3, 5, 10, 15], help="to measure")
    others = ["kafka", "no-broker", *(peer.name for peer in PEERS)]
    parser.add_argument("--without", nargs="+", default=[], choices=others, help="to leave out of `together`")
    options = parser.parse_args()
    print(f"Simulated: {options.gpus:,} GPUs, with the roles {options.layout}", flush=True)
    ledger = {"provisional_every": f"{options.minutes}m"}
    with rigged(options.gpus, window=f"{WINDOW_MINUTES}m", ledger=ledger) as rig:
        start(rig, options.layout, options.without)
        run(rig, options.layout, options.gpus, options.minutes)


if __name__ == "__main__":
    main()
