"""Options that several commands share."""

import os
import re
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from common.times import Duration, parse_time
from fallow.config import load_settings
from schemas.records.scheduling import Requirement, Selector
from schemas.settings.config import MonitoringSettings, Settings

SERVED = ("chat", "dashboard")  # the sections whose secrets only `run` and `doctor` use

_KEY, _VALUE = r"\w[\w./-]*", r"[\w.-]*"
_PRESENCE = re.compile(rf"(!?)\s*({_KEY})")
_EQUALITY = re.compile(rf"({_KEY})\s*(==?|!=)\s*({_VALUE})")
_ORDER = re.compile(rf"({_KEY})\s*([<>])\s*([0-9]+)")
_SET = re.compile(rf"({_KEY})\s+(in|notin)\s*\(([\w.,\s-]*)\)")
_COMMA_OUTSIDE_A_SET = re.compile(r",(?![^()]*\))")


def parse_selector(text: str) -> Selector:
    """Raises ValueError."""
    return tuple(_requirement(part.strip()) for part in _COMMA_OUTSIDE_A_SET.split(text) if text.strip())


def _requirement(text: str) -> Requirement:
    if match := _PRESENCE.fullmatch(text):
        return Requirement(match[2], "DoesNotExist" if match[1] else "Exists")
    if match := _EQUALITY.fullmatch(text):
        return Requirement(match[1], "NotIn" if match[2] == "!=" else "In", (match[3],))
    if match := _ORDER.fullmatch(text):
        return Requirement(match[1], "Gt" if match[2] == ">" else "Lt", (match[3],))
    if match := _SET.fullmatch(text):
        values = tuple(value.strip() for value in match[3].split(","))
        return Requirement(match[1], "In" if match[2] == "in" else "NotIn", values)
    raise ValueError(f"{text!r} is not LABEL, !LABEL, LABEL=VALUE, LABEL!=VALUE or LABEL in (A,B)")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


def time_option(text: str) -> int:
    try:
        return parse_time(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def duration_option(text: str) -> Duration:
    try:
        return Duration.parse(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def monitoring_option(text: str) -> str:
    try:
        MonitoringSettings(listen=text)
    except ValueError as error:
        raise typer.BadParameter(str(error).removeprefix("listen ")) from None
    return text


Config = Annotated[
    Path | None,
    typer.Option("--config", "-c", envvar="FALLOW_CONFIG", metavar="FILE", help="The YAML config."),
]
Kafka = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Use these Kafka brokers.")]
Monitoring = Annotated[
    str | None,
    typer.Option(parser=monitoring_option, metavar="HOST:PORT", help="Serve metrics and health here."),
]
Start = Annotated[
    int | None,
    typer.Option(
        "--from", parser=time_option, metavar="TIME", help="Start, such as 2026-09-17T14:00. UTC by default."
    ),
]
End = Annotated[
    int | None, typer.Option("--to", parser=time_option, metavar="TIME", help="End, which is not included.")
]
At = Annotated[
    int | None,
    typer.Option("--at", parser=time_option, metavar="TIME", help="In the recording. Else its end."),
]
Selectors = Annotated[
    list[str] | None,
    typer.Option("--selector", "-l", metavar="SELECTOR", help="Only such nodes, as for kubectl."),
]
MaybeRecording = Annotated[
    Path | None, typer.Argument(metavar="RECORDING", help="A recording. Without one, the live cluster.")
]
Output = Annotated[Format, typer.Option("--output", "-o", help="For people, or for programs.")]


def settings_of(
    config: Path | None,
    kafka: str | None = None,
    monitoring: str | None = None,
    *,
    without: Collection[str] = SERVED,
) -> Settings:
    settings = load_settings(config, os.environ, kafka, without=without)
    if monitoring:
        settings.monitoring.enabled, settings.monitoring.listen = True, monitoring
    return settings


def selector_option(texts: list[str] | None) -> Selector:
    try:
        return tuple(each for text in texts or () for each in parse_selector(text))
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--selector") from None


def check_at(at_ms: int | None, recording: Path | None) -> None:
    if at_ms is not None and recording is None:
        raise typer.BadParameter("it needs a recording", param_hint="--at")


def echo_json(answer: object) -> None:
    typer.echo(msgspec.json.format(msgspec.json.encode(answer)))
