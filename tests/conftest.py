"""Real servers on loopback. Each is fetched and started only when a test asks for it."""

import gc
import os
from contextlib import ExitStack
from pathlib import Path

import hypothesis
import pytest

from tests.support.kafka import run_kafka
from tests.support.kubernetes import run_control_plane
from tests.support.postgresql import run_postgresql
from tests.support.prometheus import run_prometheus
from tests.support.scene import Scene
from tests.support.schedule import FromBothEnds, put_waiting_files_first

# At Python's 700, a seventh of a test's CPU goes on searching for cycles.
gc.set_threshold(20_000)

# A deadline, or the check that inputs are made fast enough, would fail a test because the machine is busy.
hypothesis.settings.register_profile(
    "untimed", hypothesis.settings(), deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("untimed")


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with run_kafka(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with run_control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        yield plane


@pytest.fixture(scope="session")
def postgresql():
    with run_postgresql() as server:
        yield server


@pytest.fixture
def cluster(control_plane):
    """The control plane, cleared afterwards of what the test created."""
    yield control_plane
    control_plane.clear()


@pytest.fixture
def start_prometheus(tmp_path_factory):
    """Takes the arguments of `run_prometheus`, less the folder."""
    with ExitStack() as stack:

        def start(*args, **kwargs):
            return stack.enter_context(run_prometheus(tmp_path_factory.mktemp("prometheus"), *args, **kwargs))

        yield start


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path / "scene")


@pytest.fixture(scope="session")
def test_data():
    """A folder of traces and samples that are not kept in this repository."""
    folder = os.environ.get("FALLOW_TEST_DATA")
    if not folder:
        pytest.skip("FALLOW_TEST_DATA does not name a folder of test data")
    return Path(folder)


def pytest_collection_finish():
    gc.freeze()  # the modules and the tests stay to the end, so there is no use in searching them


def pytest_collection_modifyitems(items):
    put_waiting_files_first(items)


def pytest_xdist_make_scheduler(config, log):
    return FromBothEnds(config, log) if config.option.dist == "loadfile" else None
