"""What is said of a node beside its figures: unrequested work, faults and unknown accelerators."""

import pytest

from connectors.kubernetes.unknown_accelerators import is_unknown_accelerator
from schemas.records.scheduling import is_gpu
from tests.support import objects
from tests.support.objects import GPU
from tests.support.stacks import UNDISCOVERED, advertise

WORKS = "working although no pod has asked for it"


def notes(result):
    page = (result.folder / "report.html").read_text()
    assert all(note.partition(":")[0] in page for note in result.summary.notes)
    return " ".join(result.summary.notes)


def test_a_card_that_starts_to_work_with_no_request_is_named(scene):
    scene.node("n1", 2)
    scene.pod("ml/train", "n1")
    scene.gpu("n1", 0, "ml/train", 90, end=10)
    scene.gpu("n1", 1, None, lambda minute: 40 * (minute == 8), end=10)
    assert f"{WORKS}: GPU-n1-1 on n1." in notes(result := scene.replay(10))
    assert result.minutes() == {"busy": 10, "free": 10}


def test_work_that_a_pod_may_explain_is_not(scene):
    scene.node("unlabelled", 2)
    scene.pod("ml/train", "unlabelled")
    scene.gpu("unlabelled", 0, None, 90, end=8)
    scene.gpu("unlabelled", 1, None, 0, end=8)
    scene.node("left")
    scene.pod("ml/done", "left", end=3)
    scene.gpu("left", 0, "ml/done", lambda minute: 90 * (minute < 4), end=8)
    scene.node("latched")
    scene.gpu("latched", 0, None, 100, end=8, fields={"DEV_FB_USED": 0, "PROF_GR_ENGINE_ACTIVE": None})
    assert WORKS not in notes(scene.replay(8))


def test_a_pod_that_leaves_does_not_hide_work_that_is_known(scene):
    scene.node("n1", 2, labels={"eks.amazonaws.com/nodegroup": "gpu"})
    scene.pod("ml/done", "n1", end=7)
    scene.gpu("n1", 0, "ml/done", 90, end=7)
    scene.gpu("n1", 1, None, lambda minute: 40 * (minute % 8 == 0), end=16)
    result = scene.replay(16)
    assert result.told("consolidation.blocked") and not result.told("consolidation.candidate")


def test_an_xid_error_is_named_beside_an_idle_card(scene):
    scene.node("n1")
    scene.pod("ml/train", "n1")
    scene.gpu("n1", 0, "ml/train", 0, end=14, fields=lambda minute: {"DEV_XID_ERRORS": 79 * (minute >= 12)})
    opened, updated = scene.replay(14).told("idle")
    assert (opened["faults"], updated["type"]) == ([], "updated")
    assert "Xid" in updated["summary"] and "79" in updated["faults"][0]


def test_faults_are_named_beside_an_unavailable_card(scene):
    advertise(scene, 2, scene.node("n1", 2), {GPU: 2}, {GPU: 1})
    scene.gpu("n1", 0, None, 0, end=4)
    scene.gpu("n1", 1, None, 0, end=3, fields={"DEV_XID_ERRORS": 79})
    assert "79" in (said := notes(scene.replay(4))) and f"1 of {GPU} marked unhealthy on n1" in said


def test_accelerators_that_are_not_known_are_named_though_their_nodes_have_gone(scene):
    scene.node(
        "trn", labels=UNDISCOVERED, resources={"aws.amazon.com/neuron": 16, "vpc.amazonaws.com/efa": 8}, end=1
    )
    scene.node("claimed", labels=UNDISCOVERED, resources={})
    spec = {"driver": "gpu.intel.com", "nodeName": "claimed", "pool": {"name": "claimed"}}
    scene.add(objects.kube("resource.k8s.io/v1", "ResourceSlice", "claimed-gpu", spec=spec), start=1)
    assert "accelerators: aws.amazon.com/neuron on trn, gpu.intel.com on claimed." in notes(scene.replay(3))


def test_cards_that_only_the_exporter_shows_are_named(scene):
    scene.node("bare", labels=UNDISCOVERED, resources={})
    scene.gpu("bare", 0, None, 0, end=2)
    scene.node("gone", end=1)
    scene.gpu("gone", 0, None, 0, end=1)
    assert "only the exporter: 1 card on bare." in notes(scene.replay(2))


@pytest.mark.parametrize(
    ("meaning", "names"),
    [
        (
            "card",
            "nvidia.com/a100 nvidia.com/A100-80GB nvidia.com/tesla-t4 nvidia.com/l40s nvidia.com/gpu-h100",
        ),
        ("card", "nvidia.com/TU104GL_Tesla_T4 nvidia.com/GH100_H100_SXM5_80GB nvidia.com/a100.shared"),
        ("card", "amd.com/gpu amd.com/spx_nps1 k8s.amazonaws.com/vgpu volcano.sh/vgpu-number"),
        (
            "unknown",
            "gpu.intel.com/i915 habana.ai/gaudi google.com/tpu huawei.com/Ascend910",
        ),
        (
            "unknown",
            "tencent.com/vcuda-core cambricon.com/mlu370 hygon.com/dcunum nvidia.com/big",
        ),
        ("other", "nvidia.com/hostdev nvidia.com/rdma_p0 nvidia.com/resibp24s0 amd.com/nic rdma/gpu0"),
        ("unknown", "aliyun.com/gpu-mem volcano.sh/gpu-memory alpha.kubernetes.io/nvidia-gpu"),
        ("unknown", "example.net/gpu gpu.example.net furiosa.ai/rngd amd.com/gpu_vf"),
        ("other", "compute-domain.nvidia.com"),
        (
            "other",
            "nvidia.com/gpumem volcano.sh/vgpu-cores cpu hugepages-2Mi example.com/output rdma/hca_shared",
        ),
    ],
)
def test_what_a_resources_name_means(meaning, names):
    for name in names.split():
        assert (
            "card" if is_gpu(name) else "unknown" if is_unknown_accelerator(name) else "other"
        ) == meaning, name
