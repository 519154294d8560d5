"""The dashboard as a role of `fallow run`, in the process of the pipeline."""

import asyncio
import logging
import re
import socket
from contextlib import closing

import aiohttp
import pytest

from connectors.bus.sqlite import SqliteBus
from fallow.dashboard import app
from fallow.dashboard.model import Model
from schemas import dashboard_settings, readiness
from schemas.errors import FallowError
from tests.dashboard.visits import Visitor, configured
from tests.support.command import fallow, write_config


@pytest.fixture
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(readiness, "CHECKS", {})
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as bus:
        yield bus


def fail(*_):
    raise ZeroDivisionError


def test_off_loopback_it_does_not_start_unguarded(tmp_path):
    result = fallow("run", "-c", write_config(tmp_path), cwd=tmp_path, FALLOW_DASHBOARD__LISTEN="0.0.0.0:0")
    assert result.returncode == 1
    assert "which is not loopback, it needs tokens or a proxy" in result.stderr


async def test_a_port_that_is_taken_stops_only_a_dashboard_that_was_asked_for(bus, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        monkeypatch.setattr(dashboard_settings, "DEFAULT_LISTEN", address)
        await app.run_dashboard(configured(listen=None), bus, is_asked_for=False)
        assert f"cannot listen on {address}" in caplog.text
        for listen, is_asked_for in ((address, False), (None, True)):
            with pytest.raises(FallowError, match=f"cannot listen on {address}"):
                await app.run_dashboard(configured(listen=listen), bus, is_asked_for=is_asked_for)


async def test_a_fault_at_the_start_stops_only_a_dashboard_that_was_asked_for(bus, monkeypatch, caplog):
    monkeypatch.setattr(app, "add_pages", fail)
    await app.run_dashboard(configured(), bus, is_asked_for=False)
    assert "Fallow runs without it" in caplog.text
    with pytest.raises(ZeroDivisionError):
        await app.run_dashboard(configured(), bus, is_asked_for=True)


async def test_faults_in_reading_and_answering_stop_nothing(bus, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    troubles, recovered = [], asyncio.Event()

    async def run(_):
        if not troubles:
            asyncio.get_running_loop().call_soon(lambda: troubles.append(readiness.troubles()["dashboard"]))
            raise FallowError("the broker has gone")
        recovered.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Model, "run", run)
    monkeypatch.setattr(app, "describe", fail)
    monkeypatch.setattr(app, "_RETRY_SECONDS", 0.01)
    async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
        role = tasks.create_task(app.run_dashboard(configured(), bus, is_asked_for=True))
        await recovered.wait()
        url = re.search(r"the dashboard is at (\S+)", caplog.text)[1]
        async with aiohttp.ClientSession(url) as http:
            visitor = Visitor(url, http)
            assert await visitor.get("/openapi.json") == (500, {"error": "Fallow failed; its log says why"})
            assert (await visitor.get("/session"))[0] == 200
        role.cancel()
    assert "the broker has gone" in caplog.text
    assert "could not read the topics" in troubles[0]
    assert readiness.troubles() == {"dashboard": None}
