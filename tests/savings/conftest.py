import pytest

from tests.savings.farm import Farm


@pytest.fixture
def farm(scene, monkeypatch):
    return Farm(scene, monkeypatch)
