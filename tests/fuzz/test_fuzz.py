"""The first seeds of each target. `make fuzz` is the same at length, with fresh ones."""

import pytest

from tests.fuzz.mutation import Mutator
from tests.fuzz.run import TARGETS, attempt

# Fewer for those that fold a cluster for each input.
INPUTS = {"config": 60, "rate_card_xlsx": 60, "recordings": 8, "karpenter_batches": 60, "relay_batches": 60}
INPUTS |= dict.fromkeys(["kubernetes_objects", "objects_batches", "lifecycle_batches"], 15)
INPUTS |= dict.fromkeys(["control", "samples_batches", "fleet_batches"], 10)


class Unchanged(Mutator):
    def _same(self, value, *_):
        return value

    text = damage = document = some_of = _same


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_starts_from_valid_input(name, tmp_path_factory):
    """Else it would only ever test the first check."""
    for seed in range(1 if name in INPUTS else 10):
        assert TARGETS[name](Unchanged(seed), tmp_path_factory.mktemp(name))


@pytest.mark.parametrize("name", TARGETS)
def test_changed_input_gives_a_result_or_a_clear_refusal(name):
    for seed in range(INPUTS.get(name, 200)):
        attempt(name, seed)
