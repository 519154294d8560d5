"""The commands of items, as a person would paste them."""

import os
import subprocess

import pytest

from schemas.records.objects import NodePool
from schemas.records.ownership import Bar, Owner
from schemas.settings.owner_kinds import BUILT_IN
from streams.advice import changes
from tests.streams.advice.periods import ms
from tests.streams.advice.test_pools import half_full


@pytest.mark.parametrize("node", [{}, {"provider_id": "aws:///us-east-1a/i-0abc"}, {"group": None}])
@pytest.mark.parametrize("is_static", [False, True])
def test_no_machine_goes_unless_its_drain_succeeded(node, is_static):
    period = half_full(3, cards=4, **node)
    period.add(
        NodePool(time_ms=ms(0), uid="p", name="train", consolidate_after_ms=0, static=is_static, policy="")
    )
    tools = 'kubectl() { echo "$1"; [ "$1" != drain ] || return $DRAIN; }; aws() { echo aws; }\n'
    script = tools + period.item().change

    def ran(status):
        env = os.environ | {"DRAIN": status}
        return subprocess.run(
            ["bash", "-c", script], env=env, capture_output=True, text=True, check=False
        ).stdout.split()

    assert ran("1") == ["drain"]
    assert ran("0")[1:] in (["delete"], ["patch"], ["aws", "aws"])


def test_a_kind_that_shares_its_name_with_another_is_given_its_group():
    job, stateful = (
        Owner("Job", "a", "batch.volcano.sh/v1alpha1"),
        Owner("StatefulSet", "a", "apps.kruise.io/v1beta1"),
    )
    assert changes.stop("ml", job, None, []).endswith("kubectl -n ml edit job.batch.volcano.sh a")
    assert "kubectl" not in changes.ask_for("ml", stateful, "main", {"nvidia.com/gpu": 1})


def test_a_stop_annotation_replaces_the_value_that_is_there():
    kind = next(each for each in BUILT_IN if each.kind == "InferenceService")
    command = changes.stop("ml", Owner(kind.kind, "a", kind.api_version), kind, [])
    assert command.endswith("inferenceservice.serving.kserve.io a serving.kserve.io/stop=true --overwrite")


def test_a_stop_that_stands_in_for_a_minimum_says_that_no_request_undoes_it():
    change = changes.lift([Bar("standby", "HorizontalPodAutoscaler a is at its minimum of 1")], "stop")
    assert "no request starts it again" in change
