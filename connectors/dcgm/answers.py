"""Reads answers of the Prometheus HTTP API: instant vectors and range matrices."""

from collections.abc import Iterator
from typing import Any

import msgspec

from common.times import epoch_ms
from connectors.dcgm.fields import FAULTS
from connectors.dcgm.limits import MAX_SERIES_CHARS, ScrapeError
from connectors.dcgm.samples import Samples
from connectors.dcgm.series import identify
from connectors.dcgm.vendors.vendor import Field
from schemas.records.dead_letters import DeadLetter

_PART_CHARS = 512 * 1024


class _Result(msgspec.Struct):
    metric: dict[str, str]
    value: Any = None
    values: list[Any] = []


class _Data(msgspec.Struct, rename="camel"):
    result_type: str
    result: list[Any] | None = None


class Envelope(msgspec.Struct):
    status: str = "success"
    error: str = ""
    warnings: list[str] = []


class Answer(Envelope):
    data: _Data | None = None


class _UnreadSeries(msgspec.Struct, gc=False):
    metric: msgspec.Raw
    values: msgspec.Raw = msgspec.Raw(b"[]")


class _UnreadData(msgspec.Struct, rename="camel"):
    result_type: str
    result: list[_UnreadSeries] | None = None


class UnreadAnswer(Envelope):
    """A matrix whose series are still JSON. As objects they would take several times the memory."""

    data: _UnreadData | None = None

    def parts(self) -> Iterator[Answer]:
        """At least one, each small. Raises ScrapeError where a series alone is past the limit."""
        if self.data is None:
            yield Answer(self.status, self.error)
            return
        part: list[Any] = []
        size_chars = 0
        for series in self.data.result or ():
            part.append(_decoded(series))
            size_chars += len(series.metric) + len(series.values)
            if size_chars >= _PART_CHARS:
                yield Answer(self.status, self.error, data=_Data(self.data.result_type, part))
                part, size_chars = [], 0
        yield Answer(self.status, self.error, data=_Data(self.data.result_type, part))


def _decoded(series: _UnreadSeries) -> dict[str, Any]:
    if len(series.metric) + len(series.values) > MAX_SERIES_CHARS:
        raise ScrapeError("malformed", f"one series is longer than {MAX_SERIES_CHARS:,} characters")
    return {"metric": msgspec.json.decode(series.metric), "values": msgspec.json.decode(series.values)}


def is_answer(document: dict[str, Any]) -> bool:
    return document.get("status") in ("success", "error") and "kind" not in document


def parse_answer(answer: Answer, fields: dict[str, Field], samples: Samples, line: int | None = None) -> None:
    """Raises ValueError if the answer as a whole is of no use. A bad series or point costs only itself."""
    if answer.status != "success" or answer.data is None:
        raise ValueError(f"Prometheus answered with an error: {answer.error or 'no data'}")
    if answer.data.result_type not in ("vector", "matrix"):
        raise ValueError(f"the answer is a {answer.data.result_type}, not a vector or a matrix")

    def reject(index: int, error: Exception, culprit: object) -> None:
        samples.reject(DeadLetter.of(samples.source, line, f"series {index}: {error}", repr(culprit)))

    for index, raw in enumerate(answer.data.result or (), 1):
        try:
            result = msgspec.convert(raw, _Result)
            if "__name__" not in result.metric:
                raise ValueError("it has no metric name, so it is computed and not raw samples")
            name = result.metric["__name__"]
            field, fault = fields.get(name), FAULTS.get(name)
            series = identify(result.metric) if field or fault else None
        except ValueError as error:
            reject(index, error, raw)
            continue
        if series is None:
            samples.pass_over(name)
            continue
        for point in result.values if result.value is None else [result.value]:
            try:
                seconds, value = point
                time_ms, raw_value = epoch_ms(float(seconds)), float(value)
                if field:
                    samples.add(time_ms, series, field, raw_value, line)
                elif fault and fault.holds(raw_value):
                    samples.add_fault(time_ms, series.with_fault(fault, raw_value, result.metric), line)
            except (TypeError, ValueError, OverflowError) as error:
                reject(index, error, point)
