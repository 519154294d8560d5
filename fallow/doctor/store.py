"""Asks Prometheus about one instant."""

import json
from collections.abc import Mapping

import aiohttp
import msgspec

from connectors.dcgm.answers import Answer
from connectors.dcgm.prometheus_api import PrometheusApi


class Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []  # of a range: seconds since 1970, and the value


class Store:
    def __init__(self, api: PrometheusApi, session: aiohttp.ClientSession, time_ms: int) -> None:
        self.api = api
        self.time_ms = time_ms
        self._session = session

    async def ask(self, query: str) -> Answer:
        return await self.api.ask(self._session, query, self.time_ms)

    async def series(self, query: str) -> list[Series]:
        return series_in(await self.ask(query))


def series_in(answer: Answer) -> list[Series]:
    return msgspec.convert(answer.data.result or [], list[Series]) if answer.data else []


def selector(labels: Mapping[str, str]) -> str:
    return (
        "{" + ",".join(f"{key}={json.dumps(text, ensure_ascii=False)}" for key, text in labels.items()) + "}"
    )
