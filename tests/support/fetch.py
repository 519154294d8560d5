"""Fetches the servers that the tests run against into .cache/servers/, on first use."""

import fcntl
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.support.processes import run_to_end

CACHE = Path(__file__).parents[2] / ".cache" / "servers"

KAFKA_VERSION = "4.3.2"
KUBERNETES_VERSION = "1.34.3"
COMPOSE_VERSION = "5.5.1"
ETCD_VERSION = "3.4.16"
POSTGRESQL_VERSION = "17.10"
PROMETHEUS_VERSION = "2.34.0"
HELM_VERSION = "4.2.0"

_KAFKA_POM = f"""\
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>fallow</groupId>
  <artifactId>test-broker</artifactId>
  <version>0</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
"""


def require(program):
    """Skips the test if a program is missing. In CI it fails, since a skip would pass unnoticed."""
    if shutil.which(program) is None:
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"this test needs `{program}`, which is not on the PATH")


def kafka_jars():
    """The folder that holds the broker and its dependencies."""

    def fetch(folder):
        require("mvn")
        folder.mkdir()
        pom = folder / "pom.xml"
        pom.write_text(_KAFKA_POM)
        run_to_end("mvn", "-B", "-q", "-f", pom, "dependency:copy-dependencies", "-DoutputDirectory=libs")

    return fetch_once(f"kafka-{KAFKA_VERSION}", fetch) / "libs"


def kube_apiserver():
    return _conda_programs("kubernetes-server", KUBERNETES_VERSION) / "kube-apiserver"


def kube_scheduler():
    return _conda_programs("kubernetes-server", KUBERNETES_VERSION) / "kube-scheduler"


def kube_controller_manager():
    return _conda_programs("kubernetes-server", KUBERNETES_VERSION) / "kube-controller-manager"


def etcd():
    return _conda_programs("etcd", ETCD_VERSION) / "etcd"


def helm():
    return _conda_programs("kubernetes-helm", HELM_VERSION) / "helm"


def prometheus():
    return _conda_programs("prometheus", PROMETHEUS_VERSION) / "prometheus"


def promtool():
    """conda-forge's build of Prometheus lacks it. Debian's later releases have it in a package of its own."""
    return _debian_programs("promtool", "?or(?exact-name(promtool),?exact-name(prometheus))") / "promtool"


def victoria_metrics():
    return _debian_programs("victoria-metrics", "victoria-metrics") / "victoria-metrics"


def docker_compose():
    return _conda_programs("docker-compose", COMPOSE_VERSION) / "docker-compose"


def postgresql():
    """The folder of its programs."""
    return _conda_programs("postgresql", POSTGRESQL_VERSION)


def _conda_programs(package, version):
    def fetch(folder):
        require("micromamba")
        run_to_end(
            "micromamba", "create", "-y", "-q", "-p", folder, "-c", "conda-forge", f"{package}={version}"
        )

    return fetch_once(f"{package}-{version}", fetch) / "bin"


def _debian_programs(name, pattern):
    """Unpacked, and not installed."""

    def fetch(folder):
        require("apt-get")
        with TemporaryDirectory() as scratch:
            # With package lists of its own, apt needs no root and changes nothing on the machine.
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
            run_to_end(*apt, "update")
            run_to_end(*apt, "download", pattern, cwd=scratch)
            for package in Path(scratch).glob("*.deb"):
                run_to_end("dpkg", "-x", package, folder)

    return fetch_once(name, fetch) / "usr" / "bin"


def fetch_once(name, fetch):
    """The marker is written last, so what an interrupted fetch left behind is thrown away."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / name
    marker = folder / ".fetched"
    if marker.exists():
        return folder
    with (CACHE / "fetch.lock").open("w") as lock:
        # One at a time: another process may want the same, and two runs of micromamba can fail on its cache.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            fetch(folder)
            marker.touch()
    return folder
