"""What the connector does for one change must not grow with the cluster."""

from benchmarks.connector import lives
from benchmarks.fleet import START_MS, Fleet, settings_of
from common.times import MINUTE_MS
from connectors.kubernetes import lifecycle_topic, objects_topic
from connectors.kubernetes.objects import Observation
from connectors.kubernetes.owners.ownership import OwnershipResolver
from connectors.kubernetes.parsing import parse_object
from connectors.kubernetes.records import Records
from tests.support import objects


def test_a_change_to_an_owner_joins_its_own_pods_again_and_no_others(monkeypatch):
    fleet, records, joined = Fleet(80, namespaces=1), Records(settings_of()), []
    for time_ms, document, _ in fleet.first_events():
        records.see(Observation(parse_object(document), time_ms))
    records.drain()
    ownership = OwnershipResolver.ownership
    monkeypatch.setattr(
        OwnershipResolver, "ownership", lambda *given: joined.append(given) or ownership(*given)
    )

    place = next(place for place in fleet.places if place.role == "train")
    place.owner["metadata"]["annotations"] = {"fallow/exempt": "a demo"}
    records.see(Observation(parse_object(place.owner), START_MS + 1))
    (record,), _ = records.drain()
    assert (record.uid, record.standby.reason) == (place.pod["metadata"]["uid"], "exempt: a demo")
    assert len(joined) == 1


def test_like_pods_share_their_specs_though_each_has_its_own_token():
    def served(name):
        pod = objects.pod(f"lab/{name}", "n1")
        pod["metadata"] |= {"uid": name, "creationTimestamp": "2026-01-01T00:00:00Z"}
        return parse_object(lives(pod, START_MS, deleted=False)[-1][1]).spec

    one, other = served("one"), served("other")
    assert one.containers is other.containers
    assert one.tolerations is other.tolerations


def test_a_heartbeat_is_not_joined_again_but_a_change_after_it_is(monkeypatch):
    records, node, joined = Records(settings_of()), objects.node("n1", 8), []

    def see(minute):
        node["metadata"]["resourceVersion"] = str(minute)
        node["status"]["conditions"][0]["lastHeartbeatTime"] = f"2026-01-01T00:0{minute}:00Z"
        records.see(Observation(parse_object(node), START_MS + minute * MINUTE_MS))
        return records.drain()

    assert all(see(0))
    assert see(1) == ([], [])
    for module, name in (lifecycle_topic, "node_record"), (objects_topic, "host_record"):
        make = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, make=make: joined.append(given) or make(*given))
    assert (see(2), joined) == (([], []), [])
    node["status"]["conditions"][0]["status"] = "False"
    assert [[each.schedulable for each in topic] for topic in see(3)] == [[False], [False]]
    node["metadata"]["labels"]["rack"] = "b"
    assert [each.labels["rack"] for each in see(4)[1]] == ["b"]
