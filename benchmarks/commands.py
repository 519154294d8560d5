"""Times each command that a person waits for, on a simulated input and on one ten times as large.

Audit, the ledger, the demo and `rehearse` have benchmarks of their own.
"""

import argparse
import asyncio
import resource
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from rich.progress import Progress

from benchmarks.awkward_fleets import MINUTES, POLICIES, SHAPES, write_recording
from benchmarks.live.rig import rigged
from common.times import MINUTE_MS
from fallow.config import load_settings
from fallow.offline.pipeline import Source, folded_here
from sinks.reaper.live import LiveObject
from sinks.reaper.receipts import Edit, Receipt
from streams.runtime.checkpoints import read_table
from streams.runtime.stage import ConsolidationStage
from tests.connectors.fabric import output
from tests.sinks.reaper.bench import template
from tests.support.command import FALLOW, environment, write_config
from tests.support.kubernetes import run_control_plane
from tests.support.objects import kube
from tests.support.scene import at

_FIT = "--pods", "2", "--gpus", "4"
_OF_A_RECORDING = {
    "replay": ["replay", "recording", "--out", "out"],
    "advise": ["advise", "recording"],
    "backtest": ["backtest", "recording"],
    "explain": ["explain", "lab/watched", "recording", "--at", at(MINUTES - 5)],
    "fit": ["fit", "recording", *_FIT],
    "nodes": ["nodes", "recording"],
}
_OF_A_RUNNING_FALLOW = {
    "advise": ["advise"],
    "explain": ["explain", "lab/watched"],
    "jobs": ["jobs"],
    "tail": ["tail", "--no-follow"],
    "pause": ["pause"],
    "resume": ["resume"],
}
_OF_A_WORKLOAD = {"snooze": ["snooze", "lab/web-0", "--for", "4h"], "restore": ["restore", "lab/web-0"]}
_OF_A_CLUSTER = {"doctor": ["doctor"], "fit": ["fit", *_FIT], "nodes": ["nodes"]}
_OF_FILES = {
    "--help": ["--help"],
    "topics": ["topics"],
    "prices": ["prices"],
    "fabric import": ["fabric", "import", "nccl.txt"],
    "fabric list": ["fabric", "list"],
}


def cpu_seconds(folder, *arguments, **variables):
    """Of one `fallow` command, from its start to its exit."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(
        [FALLOW, *arguments], cwd=folder, env=environment(**variables), capture_output=True, text=True
    )
    # The simulated API server grants no rights, which is a fault to the doctor.
    assert not result.returncode or (arguments[0] == "doctor" and not result.stderr), result.stderr
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def time_all(commands, config):
    return {
        name: cpu_seconds(config.parent, *words, FALLOW_CONFIG=str(config))
        for name, words in commands.items()
    }


def of_recording(shape, folder, scale):
    write_recording(folder, shape, 6 * scale)
    return time_all(_OF_A_RECORDING, folder / "fallow.yaml")


def of_running_fallow(shape, folder, scale):
    """The commands read its topics and checkpoints, which here are those that a recording leaves."""

    async def measure():
        settings = load_settings(folder / "fallow.yaml", {})
        async with folded_here(Source(folder / "recording"), settings, Progress(disable=True)) as done:
            kafka = {"prefix": done.settings.kafka.prefix}
            config = write_config(
                done.scratch, cluster=settings.cluster, state_dir=done.scratch, kafka=kafka, policies=POLICIES
            )
            seconds = time_all(_OF_A_RUNNING_FALLOW, config)
            if item_id := await open_advice(done.bus, done.settings):
                seconds |= time_all({"dismiss": ["dismiss", item_id, "--reason", "it is needed"]}, config)
            return seconds

    write_recording(folder, shape, 6 * scale)
    return asyncio.run(measure())


async def open_advice(bus, settings):
    """Opens the items, as a running Fallow does each hour. Returns the id of one, if there is any."""
    topics = settings.topics()
    table = await read_table(bus, topics.consolidation_checkpoints, [0])
    stage = ConsolidationStage(topics, 0, table)
    advisor, end_ms = stage.fold.advisor, stage.folded_until_ms
    items = advisor.advice(stage.fold.cluster).items
    list(advisor.follow_up.update(items, lambda _item: 0, settings.cluster, end_ms))
    stage.folded_until_ms += MINUTE_MS
    await bus.send(stage.checkpoint(table))
    return items[0].id if items else None


def of_namespace(folder, scale):
    """On a real API server. Fallow has scaled the first of the Deployments to 0."""
    with run_control_plane(folder) as plane:
        plane.create(kube("v1", "Namespace", "lab"))
        deployments = []
        for name in map("web-{}".format, range(100 * scale)):
            spec = {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template(name)}
            deployments.append(plane.create(kube("apps/v1", "Deployment", f"lab/{name}", spec=spec)))
        first = LiveObject("", deployments[0])
        receipt = Receipt(
            "reclaim", "spell", first.uid, 1, "scaled it to 0", [Edit(["spec", "replicas"], 1, 0)]
        )
        plane.patch(first.document, receipt.doing(first))
        return time_all(_OF_A_WORKLOAD, write_config(folder, kubernetes={"kubeconfig": plane.kubeconfig}))


def of_cluster(_folder, scale):
    with rigged(1000 * scale) as rig:
        return time_all(_OF_A_CLUSTER, rig.no_broker.config)


def of_files(folder, scale):
    rows = (f"type-{number},{1 + number / 100:.2f}" for number in range(500 * scale))
    (folder / "rates.csv").write_text("\n".join(["Instance type,Price per hour", *rows]))
    runs = (output.run(hosts=(f"a{number}", f"b{number}") * 2) for number in range(100 * scale))
    (folder / "nccl.txt").write_text("\n".join(runs))
    return time_all(_OF_FILES, write_config(folder, rate_cards=["rates.csv"], state_dir=folder))


INPUTS = {
    **{shape: partial(of_recording, shape) for shape in SHAPES},
    **{f"running_{shape}": partial(of_running_fallow, shape) for shape in ("short_jobs", "pending")},
    "cluster": of_cluster,
    "namespace": of_namespace,
    "files": of_files,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", nargs="*", default=list(INPUTS), help=", ".join(INPUTS))
    inputs = parser.parse_args().inputs
    if unknown := [name for name in inputs if name not in INPUTS]:
        parser.error(f"there is no input {unknown[0]}")
    print("CPU-seconds, on the smaller input and on the larger")
    for name in inputs:
        with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
            small, large = INPUTS[name](Path(first), 1), INPUTS[name](Path(second), 10)
        figures = (f"{command} {small[command]:.1f} and {large[command]:.1f}" for command in small)
        print(f"{name}: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
