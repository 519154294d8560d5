import pytest

from tests.consolidation.pools import Lab


@pytest.fixture
def lab(scene):
    return Lab(scene)
