"""A control plane for a real controller to work on, with simulated nodes, and Fallow beside it."""

import json
import signal
import time
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import quote

from tests.controllers.isolation import require_isolation
from tests.controllers.kubelet import Kubelet
from tests.support import command, fetch
from tests.support.exporter import run_exporter
from tests.support.kubernetes import ControlPlane, Refused
from tests.support.objects import kube
from tests.support.processes import Server


@contextmanager
def run_cluster(folder, *, with_pods=True):
    """Without pods it is only an API server: nothing makes, binds or runs them."""
    require_isolation()
    cluster = Cluster(folder)
    with ExitStack() as stack:
        for server in cluster.servers:
            stack.enter_context(server)
        stack.callback(cluster.disconnect)
        if with_pods:
            kubelet = Kubelet(cluster)
            stack.enter_context(cluster.scheduler(lambda: True))
            stack.enter_context(cluster.controller_manager())
            stack.enter_context(kubelet.running())
            cluster.exporter_port = stack.enter_context(run_exporter(kubelet.metrics))
        yield cluster


class Cluster(ControlPlane):
    def __init__(self, folder):
        super().__init__(folder)
        self.folder = folder
        self.exporter_port = None

    def controller_manager(self):
        arguments = [
            f"--kubeconfig={self.kubeconfig}",
            "--controllers=deployment,replicaset,statefulset,daemonset,job,disruption,garbagecollector,podgc",
            "--kube-api-qps=1000",
            "--kube-api-burst=1000",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        log_file = self.folder / "kube-controller-manager.log"
        return Server([fetch.kube_controller_manager(), *arguments], log_file, lambda: True)

    def install(self, crds):
        """Returns once they are served, since a controller exits if they are not."""
        for crd in crds:
            self.create(crd)
        for crd in crds:
            spec = crd["spec"]
            stored = next(each["name"] for each in spec["versions"] if each["storage"])
            wait_for(lambda: self._serves(f"{spec['group']}/{stored}", spec["names"]["kind"]), "a CRD")  # noqa: B023

    def items(self, api, kind, namespace=None, selector=""):
        """By default, those of all namespaces."""
        path = self._collection_path(kube(api, kind, f"{namespace or '*'}/")).replace("/namespaces/*", "")
        found = self.request("GET", f"{path}?labelSelector={quote(selector)}")["items"]
        return [{"apiVersion": api, "kind": kind, **each} for each in found]

    def running_pods(self, namespace, selector=""):
        pods = self.items("v1", "Pod", namespace, selector)
        alive = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
        return [pod for pod in alive if pod["status"]["phase"] == "Running"]

    def _serves(self, api, kind):
        with suppress(Refused, KeyError):
            return self.items(api, kind) == []


class Fallow:
    """`fallow run` and `fallow record`. The folder `scene` gets the recording, and its config."""

    def __init__(self, cluster, policies, **live):
        """`policies` has the settings that a replay needs too, and `live` the rest."""
        self.scene = cluster.folder / "scene"
        self.scene.mkdir()
        command.write_config(self.scene, **policies)
        self._folder = cluster.folder
        self._config = command.write_config(
            cluster.folder,
            state_dir=cluster.folder / "state",
            kubernetes={"kubeconfig": cluster.kubeconfig},
            dcgm={"urls": [f"http://127.0.0.1:{cluster.exporter_port}/metrics"], "interval": "20s"},
            **policies,
            **live,
        )

    @contextmanager
    def running(self):
        recording = ["record", self.scene / "recording", "--config", self._config]
        with (
            command.running(self._folder / "fallow.log", "run", "--config", self._config),
            command.running(self._folder / "record.log", *recording) as recorder,
        ):
            wait_for((self._folder / "state" / "topics.db").exists, "Fallow to start")
            yield self
            recorder.send_signal(signal.SIGINT)
            recorder.wait()

    def do(self, *arguments):
        done = command.fallow(*arguments, "--config", self._config)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def told(self, family):
        """The events' data so far, each with its `time` and its type's last word. This starts a process."""
        events = map(json.loads, self.do("tail", "--no-follow", "--json", "--type", family).splitlines())
        return [
            each["data"] | {"time": each["time"], "type": each["type"].rpartition(".")[2]} for each in events
        ]


def wait_for(look, what, *, seconds=600, every=1):
    """Returns the first true result of `look()`."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(every)
    return found
