"""The sets of policies to compare: the config's own, those in files, and Fallow's suggestion."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import yaml

from common.errors import FallowError
from common.times import Duration
from fallow.config import ENV_PREFIX, load_settings, read_small
from schemas.settings.config import Settings
from schemas.settings.policies import Policy

SUGGESTED = """\
policies:
  # Without apply_to_running, a rule spares for good all that runs when it comes into force.
  # Serving pods often wake after an idle hour, so their owners are only told.
  - name: serving
    match: {framework: serving}
    warn_after: 1h
    apply_to_running: true
  - name: notebooks
    match: {framework: notebook}
    warn_after: 2h
    reclaim_after: 4h
    apply_to_running: true
  - name: training
    match: {framework: training}
    grace: 30m
    warn_after: 1h
    reclaim_after: 2h
    apply_to_running: true
  - name: others
    warn_after: 2h
    apply_to_running: true
"""
# From a file that is a whole config.
_TAKEN = ("policies", "shared_pool", "max_snooze", "max_exemption", "uncapped_namespaces")
_EXAMPLE = "such as `- reclaim_after: 1h`, or a config with a `policies` key"


class Candidate(NamedTuple):
    name: str
    settings: Settings
    notes: Sequence[str] = ()


def candidates(settings: Settings, config: Path | None, files: Sequence[Path]) -> list[Candidate]:
    """All have the config's prices and thresholds, so that only their policies tell them apart."""
    files = list(dict.fromkeys(files))
    stems = ["config", "suggested", *(path.stem for path in files)]
    return [
        *([Candidate("config", settings)] if settings.policies else []),
        *(
            _candidate(
                path.stem if stems.count(path.stem) == 1 else str(path),
                read_small(path, "policies"),
                path,
                config,
            )
            for path in files
        ),
        Candidate("suggested", with_suggested(settings)),
    ]


def with_suggested(settings: Settings) -> Settings:
    policies = msgspec.yaml.decode(
        SUGGESTED, type=dict[str, list[Policy]], dec_hook=lambda _, text: Duration.parse(text)
    )
    return msgspec.structs.replace(settings, **policies)


def _candidate(name: str, data: bytes, origin: Path | str, config: Path | None) -> Candidate:
    """The file's keys go in as overrides of the config, and so are read and checked just as its own are."""
    sections = _sections(data, origin)
    overrides = {ENV_PREFIX + key.upper(): _as_variable(sections[key]) for key in _TAKEN if key in sections}
    try:
        settings = load_settings(config, {**os.environ, **overrides})
    except FallowError as error:  # the config alone has been loaded, so the fault is in this file
        reason = str(error).removeprefix(str(config)).partition(": ")[2]
        raise FallowError(f"{origin}: {reason}") from None
    if not settings.policies:
        raise FallowError(f"{origin} has no rules. Expected a list, {_EXAMPLE}.")
    unused = ", ".join(key for key in sections if key not in _TAKEN)
    return Candidate(name, settings, [f"Not taken from {origin}: {unused}."] if unused else [])


def _as_variable(node: yaml.Node) -> str:
    return str(node.value if isinstance(node, yaml.ScalarNode) else yaml.serialize(node))


def _sections(data: bytes, origin: Path | str) -> dict[str, yaml.Node]:
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FallowError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FallowError(f"{origin}: not YAML in UTF-8: {error}") from None
    if isinstance(root, yaml.SequenceNode):
        return {"policies": root}
    sections = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        if (name := str(key.value)) in sections:
            raise FallowError(f"{origin}:{key.start_mark.line + 1}: the key {name} is given twice")
        sections[name] = value
    sections = {key: node for key, node in sections.items() if not node.tag.endswith(":null")}
    if "policies" not in sections:
        raise FallowError(f"{origin} has no rules. Expected a list, {_EXAMPLE}.")
    return sections
