"""The cluster and the files that the manual's examples speak of."""

import json
import shutil
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from uuid import uuid4

import msgspec

from common.times import HOUR_MS, floor_to
from connectors.clock import now_ms
from sinks.reaper.receipts import ANNOTATIONS, Edit, Receipt
from tests.connectors.bills import simulated
from tests.connectors.fabric import output as nccl
from tests.fallow.offline.stores import stored
from tests.support import objects
from tests.support.command import fallow, running
from tests.support.exporter import run_exporter
from tests.support.prometheus import run_prometheus
from tests.support.scene import START_MS, Scene

_CARDS = 8
_RACK = "topology.k8s.aws/network-node-layer-3"
_NODE = {
    "labels": {"node.kubernetes.io/instance-type": "p4d.24xlarge", "pool": "a100", _RACK: "r1"},
    "resources": {objects.GPU: _CARDS, "cpu": 96, "memory": 2**40, "pods": 110},
    "spec": {"providerID": f"aws:///us-east-2a/{simulated.INSTANCE}"},
}


class Site(NamedTuple):
    folder: object  # of files to start from
    kubeconfig: object
    brokers: str
    prometheus_url: str
    exporter_port: int


@contextmanager
def run_site(folder, plane, kafka):
    """With a Fallow that runs, and that has a ledger of September 2026."""
    scene = Scene(folder / "files")
    scene.node("gpu-1", _CARDS, **_NODE)
    scene.pod("lab/notebook", "gpu-1", labels={"team": "vision"})
    scene.gpu("gpu-1", 0, "lab/notebook", 0)
    with ExitStack() as stack:
        stack.callback(plane.clear)
        port = stack.enter_context(run_exporter(_metrics))
        _fill_cluster(plane, port)
        (folder / "prometheus").mkdir()
        prometheus = stack.enter_context(
            run_prometheus(folder / "prometheus", _lately(stored(scene, 60)), [f"127.0.0.1:{port}"])
        )
        scene.config |= {
            "state_dir": str(folder / "state"),
            "kubernetes": {"kubeconfig": str(plane.kubeconfig)},
            "kafka": {"prefix": f"t{uuid4().hex}", "partitions": 1},
            "dcgm": {"interval": "2s"},
            "ledger": {"file": "ledger.db"},
            "policies": [{"reclaim_after": "1h"}],
            "budgets": [{"team": "vision", "amount": 100}],
        }
        scene.write()
        stack.enter_context(running(folder / "running.log", "run", "-c", scene.folder / "fallow.yaml"))
        _fill_folder(scene)
        yield Site(scene.folder, plane.kubeconfig, kafka.brokers, prometheus.url, port)


def _metrics():
    for index in range(_CARDS):
        fields = {"DEV_GPU_UTIL": 0, "DEV_TOTAL_ENERGY_CONSUMPTION": round(time.time() * 1000)}
        yield from objects.dcgm_lines(
            objects.card_labels("gpu-1", index, None if index else "lab/notebook"), fields
        )


def _lately(history):
    """The same samples, from two hours ago on."""
    later_seconds = (floor_to(now_ms(), HOUR_MS) - 2 * HOUR_MS - START_MS) / 1000
    lines = (line.rpartition(" ") for line in history.splitlines())
    return "\n".join(f"{sample} {float(seconds) + later_seconds}" for sample, _, seconds in lines)


def _fill_cluster(plane, exporter_port):
    plane.create(objects.kube("v1", "Namespace", "lab", labels={"team": "vision"}))
    plane.create(objects.node("gpu-1", _CARDS, **_NODE))
    plane.create(objects.pod("lab/notebook", "gpu-1"))
    exporter = objects.pod("lab/dcgm-exporter-x1", "gpu-1", {})
    exporter["spec"]["containers"][0]["ports"] = [{"name": "metrics", "containerPort": exporter_port}]
    exporter["status"]["podIP"] = "127.0.0.1"
    plane.create(exporter)

    # A Deployment that the reaper has scaled to zero, and whose pod has yet to go.
    labels = {"app": "trainer"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [objects.container({objects.GPU: 1})]}}
    spec = {"replicas": 0, "selector": {"matchLabels": labels}, "template": template}
    trainer = plane.create(objects.kube("apps/v1", "Deployment", "lab/trainer", spec=spec))
    plane.create(objects.pod("lab/trainer-1", "gpu-1", owner=trainer))
    edits = [Edit(["spec", "replicas"], 1, 0)]
    receipt = Receipt("reclaim", "spell", trainer["metadata"]["uid"], now_ms(), "scaled it to zero", edits)
    plane.patch(
        trainer,
        {"metadata": {"annotations": {ANNOTATIONS["reclaim"]: msgspec.json.encode(receipt).decode()}}},
    )


def _fill_folder(scene):
    folder = scene.folder
    shutil.copytree(scene.recording, folder / "monday")
    shutil.copy(folder / "fallow.yaml", folder / "lab.yaml")
    scene.node("gpu-2", start=14 * 24 * 60)  # so that the recording reaches into October
    scene.write()
    done = fallow("ledger", "import", "recording", "-c", "fallow.yaml", cwd=folder)
    assert done.returncode == 0, done.stderr
    simulated.write(folder / "bill" / "cur.csv", [simulated.cur(30, hour=14)])
    (folder / "rack-1.log").write_text(nccl.run())
    (folder / "snapshot").mkdir()
    for name, after in ("eager", "20m"), ("patient", "4h"):
        (folder / f"{name}.yaml").write_text(json.dumps([{"reclaim_after": after}]))
