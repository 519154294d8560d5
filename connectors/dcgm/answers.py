"""Reads answers of the Prometheus HTTP API: instant vectors and range matrices."""

from typing import Any

import msgspec

from connectors.dcgm.fields import Field
from connectors.dcgm.samples import Samples
from connectors.dcgm.series import identify
from schemas.dead_letters import DeadLetter
from schemas.times import epoch_ms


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
            field = fields.get(result.metric["__name__"])
            series = identify(result.metric) if field else None
        except ValueError as error:
            reject(index, error, raw)
            continue
        if field is None or series is None:
            continue
        for point in result.values if result.value is None else [result.value]:
            try:
                seconds, value = point
                samples.add(epoch_ms(float(seconds)), series, field, float(value), line)
            except (TypeError, ValueError, OverflowError) as error:
                reject(index, error, point)
