from contextlib import closing

import pytest

from connectors.bus.sqlite import SqliteBus
from fallow.dashboard import sending, sessions
from fallow.dashboard.queries import evidence
from tests.fallow.dashboard.pipeline import Pipeline


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """No wait for a topic runs out, however slow the machine."""
    for module in sending, sessions:
        monkeypatch.setattr(module, "_PATIENCE_SECONDS", 120)
    monkeypatch.setattr(evidence, "PATIENCE_SECONDS", 120)


@pytest.fixture
def bus(tmp_path):
    with closing(SqliteBus(tmp_path / "topics.db", durable=False)) as bus:
        yield bus


@pytest.fixture
async def pipeline(bus, monkeypatch):
    pipeline = Pipeline(bus, monkeypatch)
    yield pipeline
    await pipeline.stop()
