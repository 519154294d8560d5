"""Simulated AMD nodes, from the exporter's lines to the ledger and the findings."""

import json

import pytest

from tests.fallow.offline.stores import audit, stored
from tests.support.amd import MODES, device_labels, device_series, line
from tests.support.objects import GPU
from tests.support.scene import Scene, ms

MINUTES = 14
LABELS = {f"{GPU}.count": None, f"{GPU}.product": None, "amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM"}
PODS = {0: ("ml/notebook", 0), 1: ("ml/train", 96)}  # on the node's first devices


def two_cards(folder, mode, resource="amd.com/gpu", frozen_from=MINUTES, by_metric=False, **options):
    """As lines of text or as one answer of Prometheus for each metric."""
    scene, each = Scene(folder), MODES[mode]
    scene.node("n1", labels=LABELS, resources={resource: 2 * each})
    for name, _ in PODS.values():
        scene.pod(name, "n1", {resource: 1})
    points = {}
    for step in range(2 * MINUTES):
        microjoules = 9e13 + 4.2e9 * min(step, 2 * frozen_from)
        for device in range(2 * each):
            holder, percent = PODS.get(device, (None, 0))
            labels = device_labels("n1", device // each, holder, mode, device % each)
            card_percent = 96 // each if device == 0 and each > 1 else percent
            for name, own, value in device_series(
                labels, percent, card_percent, microjoules=microjoules, **options
            ):
                points.setdefault(name, {}).setdefault(tuple(own.items()), []).append((ms(step / 2), value))
    for name, series in points.items():
        if by_metric:
            result = [
                {"metric": dict(own, __name__=name), "values": [[at / 1000, str(v)] for at, v in values]}
                for own, values in series.items()
            ]
            answer = {"status": "success", "data": {"resultType": "matrix", "result": result}}
            (scene.recording / f"{name}.json").write_text(json.dumps(answer))
        else:
            scene.lines += [
                line(name, dict(own), v, at) for own, values in series.items() for at, v in values
            ]
    return scene


def replayed(*args, **options):
    return two_cards(*args, **options).replay(MINUTES)


@pytest.mark.parametrize(
    ("mode", "resource"),
    [
        ("spx", "amd.com/gpu"),
        ("spx", "amd.com/spx_nps1"),
        ("dpx", "amd.com/gpu"),
        ("cpx", "amd.com/gpu"),
        ("cpx", "amd.com/cpx_nps4"),
    ],
)
def test_a_partition_is_its_share_of_a_card_and_is_measured_alone(tmp_path, mode, resource):
    result, share = replayed(tmp_path, mode, resource), MINUTES / MODES[mode]
    assert result.minutes(pod="notebook") == {"idle": share}
    assert result.minutes(pod="train") == {"busy": share}
    assert sum(result.minutes().values()) == 2 * MINUTES
    assert result.story() == [(10, "notebook", "opened idle")]
    assert (result.told("idle.opened")[0]["gpus"], result.dead_letters) == (1 / MODES[mode], [])


@pytest.mark.parametrize("by_metric", [False, True])
def test_every_partition_of_a_frozen_card_is_unmeasured(tmp_path, by_metric):
    result = replayed(tmp_path, "dpx", frozen_from=2, by_metric=by_metric)
    assert result.minutes(pod="notebook") == {"idle": 2.5, "unmeasured": 4.5}
    assert result.minutes(pod="train") == {"busy": 2.5, "unmeasured": 4.5}


def test_a_quiet_card_at_a_high_power_is_not_believed(tmp_path):
    assert replayed(tmp_path, "spx", watts=600).minutes(pod="notebook") == {"unmeasured": MINUTES}


def test_a_busy_partition_explains_its_cards_power(tmp_path):
    assert replayed(tmp_path, "dpx", watts=600).minutes(pod="notebook") == {"idle": MINUTES / 2}


def test_an_audit_with_no_node_labels_finds_the_same(tmp_path, start_prometheus):
    scene = two_cards(tmp_path, "qpx", frozen_from=9, healthy=0)
    audited = audit(scene, start_prometheus(stored(scene, MINUTES, labels=False)).url, MINUTES)
    assert audited.minutes(pod="notebook") == {"idle": 3, "unmeasured": 0.5}
    assert audited.minutes() == scene.replay(MINUTES).minutes()
    assert audited.story() == [(10, "notebook", "opened idle"), (13, "notebook", "closed idle: unmeasured")]
    assert "failed health check" in json.dumps(audited.told("idle.opened"))
    assert "DCGM_" not in audited.printed
