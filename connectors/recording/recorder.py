"""Writes what the live connectors see into a recording, in the formats that it came in."""

import gzip
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from common.times import format_time
from connectors.dcgm.unread import kind_of
from connectors.dcgm.vendors import VENDORS
from connectors.kubernetes.objects import VISIBLE_DEVICES, Observation
from connectors.kubernetes.owners.objects import bare_serve_config
from connectors.kubernetes.parsing import kept_annotations
from connectors.recording.files import FORMAT_FILE, FORMAT_VERSION

# A recording gets passed around, and these are where secrets hide. What Fallow reads of them is put back.
_LEFT_OUT = frozenset(
    {
        "env",
        "command",
        "args",
        "exec",
        "httpHeaders",
        "message",
        "options",
        "volumeAttributes",
        "triggers",
        "runtimeEnvYAML",
        "rayStartParams",
        "managedFields",
    }
)
_KAI_REASONS = "schedulingConditions"
_OF_EXPORTERS = tuple(prefix for vendor in VENDORS for prefix in vendor.metric_prefixes)
_USER_KEYS = ("labels", "matchLabels", "nodeSelector", "selector")


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.counts: Counter[str] = Counter()  # of what was written, by file
        self._folder = folder
        self._files: dict[str, gzip.GzipFile] = {}
        self._uids: set[str] = set()
        self._open = ExitStack()

    def close(self) -> None:
        self._open.close()

    def flush(self) -> None:
        """Makes what is written so far readable, even if the process is then killed."""
        for file in self._files.values():
            file.flush()

    def observation(self, observation: Observation, document: dict[str, Any] | None) -> None:
        uid = observation.object.metadata.uid
        change = "DELETED" if observation.deleted else "MODIFIED" if uid in self._uids else "ADDED"
        (self._uids.discard if observation.deleted else self._uids.add)(uid)
        event: dict[str, Any] = {
            "time": format_time(observation.seen_ms),
            "type": change,
            "object": _scrub(document) or observation.object,
        }
        if document:
            _keep_explanations(document, event["object"])
            _keep_visible_devices(document, event["object"])
        if observation.missed_since_ms is not None:
            event["missedSince"] = format_time(observation.missed_since_ms)
        self._write("cluster.jsonl.gz", msgspec.json.encode(event))

    def scrape(self, lines: list[str], time_ms: int, node: str | None) -> None:
        """Each line gets the time and the node of the scrape, as Prometheus would add them."""
        target = f'node="{node}",' if node else ""
        stamped = []
        for line in lines:
            name, _, rest = line.rstrip().partition("{")
            if rest and (name.lower().startswith(_OF_EXPORTERS) or kind_of(name)):
                has_time = len(rest.rpartition("}")[2].split()) > 1
                stamped.append(f"{name}{{{target}{rest}" + ("" if has_time else f" {time_ms}"))
        if stamped:
            self._write("dcgm.prom.gz", "\n".join(stamped).encode())

    def answer(self, body: bytes) -> None:
        self._write("prometheus.jsonl.gz", msgspec.json.format(body, indent=-1))

    def log_line(self, line: str) -> None:
        self._write("karpenter.log.gz", line.rstrip("\r\n").encode())

    def _write(self, name: str, data: bytes) -> None:
        if not self._files:
            (self._folder / FORMAT_FILE).write_text(f"{FORMAT_VERSION}\n", encoding="utf-8")
        if name not in self._files:
            self._files[name] = self._open.enter_context(
                gzip.GzipFile(self._folder / name, "xb", compresslevel=6)
            )
        self._files[name].write(data + b"\n")
        self.counts[name] += 1


def _scrub(value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_scrub(item) for item in value]
    if key == "serveConfigV2":
        return bare_serve_config(str(value))
    if not isinstance(value, dict) or key in _USER_KEYS:
        return value
    if value.get("kind") == "HelmRelease" and "spec" in value:  # whose chart values may be anything
        value = value | {"spec": {"driftDetection": value["spec"].get("driftDetection")}}
    if key == "annotations":
        return kept_annotations(value)
    return {name: _scrub(item, name) for name, item in value.items() if name not in _LEFT_OUT}


def _keep_explanations(document: dict[str, Any], scrubbed: dict[str, Any]) -> None:
    """Puts back the messages that Fallow reads. An autoscaler or a scheduler writes them, not a workload."""
    if document["kind"] == "Event":
        scrubbed["message"] = document.get("message", "")
    elif document["kind"] == "Workload":
        for condition, kept in zip(
            *((each.get("status") or {}).get("conditions") or [] for each in (document, scrubbed)),
            strict=True,
        ):
            if condition.get("type") in ("QuotaReserved", "Evicted"):
                kept["message"] = condition.get("message", "")
    elif document["kind"] == "PodGroup" and (said := (document.get("status") or {}).get(_KAI_REASONS)):
        scrubbed["status"][_KAI_REASONS] = said


def _keep_visible_devices(document: dict[str, Any], scrubbed: dict[str, Any]) -> None:
    """Without that variable, a pod that may work on another card would replay as idle."""
    for key in ("containers", "initContainers") if document["kind"] == "Pod" else ():
        lists = ((each.get("spec") or {}).get(key) or [] for each in (document, scrubbed))
        for container, kept in zip(*lists, strict=True):
            if env := [each for each in container.get("env") or () if each.get("name") == VISIBLE_DEVICES]:
                kept["env"] = env
