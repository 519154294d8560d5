"""An audit keeps its samples as columns, and so reads them back in another way than a replay does."""

from xml.etree.ElementTree import tostring

from tests.audit.stores import audit, stored
from tests.report.reading import Report

MINUTES = 300


def test_an_audit_and_a_replay_show_the_same(scene, start_prometheus):
    # This threshold calls the pod busy for longer, so the suggested policies need its samples again.
    scene.config["policies"] = [{"threshold_percent": 1, "reclaim_after": "30m", "evict_bare_pods": True}]
    scene.node("n1")
    scene.pod("ml/hub", "n1", labels={"component": "singleuser-server"})
    scene.gpu(
        "n1", 0, "ml/hub", lambda minute: 90 if minute < 40 else 3 * (minute < 100), end=MINUTES, every=1
    )
    replayed = Report(scene.replay(MINUTES))
    audited = Report(audit(scene, start_prometheus(stored(scene, MINUTES)).url, MINUTES))
    for section in ("states", "teams", "pods", "nodes", "policies"):
        assert tostring(audited.part(section)) == tostring(replayed.part(section))
    *_, with_consent = audited.rows("suggested").values()
    assert with_consent["Released, USD"] == "0.33"  # from minute 280
    assert audited.rows("own")["Total"]["Released, USD"] == "2.83"  # from minute 130
