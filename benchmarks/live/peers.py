"""The servers that Fallow is compared with. Each scrapes the same exporters, as often as Fallow does."""

import json
import os
import subprocess
from typing import NamedTuple

from connectors.dcgm.fields import FAULTS, fields_by_name
from tests.support import fetch

IDLE_QUERY = 'avg_over_time(DCGM_FI_DEV_GPU_UTIL{pod!="", namespace!="gpu-operator"}[10m]) < 5'
_VICTORIA_METRICS, _VICTORIA_METRICS_VERSION = "github.com/VictoriaMetrics/VictoriaMetrics", "v1.151.0"


def _prometheus(config, storage, address):
    return [
        fetch.prometheus(),
        f"--config.file={config}",
        f"--storage.tsdb.path={storage}",
        f"--web.listen-address={address}",
    ]


def _victoria_metrics(config, storage, address):
    """Debian's, which the tests use, is years older."""

    def build(folder):
        fetch.require("go")
        download = ["go", "mod", "download", "-json", f"{_VICTORIA_METRICS}@{_VICTORIA_METRICS_VERSION}"]
        source = json.loads(subprocess.check_output(download))["Dir"]
        command = ["go", "build", "-mod=mod", "-o", f"{folder}{os.sep}", "./app/victoria-metrics"]
        subprocess.run(command, cwd=source, check=True)

    return [
        fetch.fetch_once(f"victoria-metrics-{_VICTORIA_METRICS_VERSION}", build) / "victoria-metrics",
        f"-promscrape.config={config}",
        f"-storageDataPath={storage}",
        f"-httpListenAddr={address}",
    ]


class Peer(NamedTuple):
    name: str
    command: object  # made from its config file, its storage folder and its address
    is_trimmed: bool  # it keeps only the fields that Fallow reads

    def scrape_config(self, targets, interval_ms):
        job = {
            "job_name": "dcgm",
            "scrape_interval": f"{interval_ms}ms",
            "params": {"for": [self.name]},  # by which the exporters count
            "static_configs": [{"targets": targets}],
        }
        if self.is_trimmed:
            read = "|".join([*fields_by_name(), *FAULTS])
            job["metric_relabel_configs"] = [{"action": "keep", "source_labels": ["__name__"], "regex": read}]
        return {"scrape_configs": [job]}


PEERS = [
    Peer("prometheus", _prometheus, False),
    Peer("prometheus-trimmed", _prometheus, True),
    Peer("victoria-metrics", _victoria_metrics, False),
    Peer("victoria-metrics-trimmed", _victoria_metrics, True),
]
