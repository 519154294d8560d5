"""Commands for a person to paste. Every name is quoted for the shell."""

import json
import shlex
from collections.abc import Mapping
from typing import Any


def resource(kind: str, api_version: str) -> str:
    """Without its group, kubectl would take Volcano's Job for Kubernetes' own of that name."""
    group = api_version.rpartition("/")[0]
    return kind if group in ("", "apps", "batch") else f"{kind}.{group}"


def command(verb: str, kind: str, namespace: str, *rest: str) -> str:
    return shlex.join(["kubectl", *(["-n", namespace] if namespace else []), verb, kind.lower(), *rest])


def patch(kind: str, namespace: str, name: str, fields: Mapping[str, object], how: str = "merge") -> str:
    """`fields` are by dotted path. None takes one out."""
    body: dict[str, Any] = {}
    for path, value in fields.items():
        *parents, last = path.split(".")
        inner = body
        for key in parents:
            inner = inner.setdefault(key, {})
        inner[last] = value
    return command(
        "patch", kind, namespace, name, f"--type={how}", "-p", json.dumps(body, separators=(",", ":"))
    )
