"""Events of advice, for the tests of those who read them."""

import msgspec

from common.bus import Message
from common.ids import derive_id
from common.times import DAY_MS, format_time
from schemas.events.advice import AdviceEvent

_SINCE = "2026-09-01T00:00:00Z"
_WORKLOAD = {
    "type": "workload",
    "since": _SINCE,
    "pods": 1,
    "held_gpus": 2,
    "pools": ["general"],
    "unmeasured_percent": 0.5,
    "last_work": None,
    "point_readings": False,
}
_POOL = {
    "type": "pool",
    "since": _SINCE,
    "autoscaler": None,
    "pool_nodes": 4,
    "pods_placed": 12,
    "pods_pinned": 0,
    "node_names": ["n4"],
    "peak_held_gpus": 5,
    "is_exact": True,
}


def item(name, per_month="730", namespace="shop", owner_kind="Deployment", **more):
    return {
        "id": f"reclaim/{namespace}/{owner_kind}/{name}",
        "kind": "reclaim",
        "namespace": namespace,
        "name": name,
        "owner_kind": owner_kind,
        "summary": f"{namespace}/{name} has done no work for 2 days: stop it.",
        "change": f"# Stop it.\nkubectl -n {namespace} scale deployment/{name} --replicas=0",
        "gpus": 2,
        "per_month": per_month,
        "currency": per_month and "USD",
        "list_price": False,
        "risk": "low",
        "risk_reason": "It can be started again.",
        "evidence": _WORKLOAD,
    } | more


def pool_item(name, per_month="1460", **more):
    own = {
        "id": f"remove_nodes/{name}",
        "kind": "remove_nodes",
        "summary": f"The pool {name} can give back 1 node.",
        "change": "kubectl drain n4",
        "nodes": 1,
        "nodes_with_advice": 2,
        "saving_per_month": per_month,
        "saving_with_advice_per_month": str(2 * int(per_month)),
        "evidence": _POOL,
    }
    return item(name, per_month, None, None) | own | more


def review(time_ms, **more):
    period = {"since": format_time(time_ms - 2 * DAY_MS), "until": format_time(time_ms)}
    return {"summary": "", "currency": "USD", "bill_per_month": "8030", "pools": []} | period | more


def message(topics, time_ms, verb, data):
    """It is checked against the schema."""
    head = {
        "id": derive_id(time_ms, verb, data),
        "source": "lab",
        "subject": "",
        "time": format_time(time_ms),
    }
    event = msgspec.convert(head | {"type": f"fallow.advice.{verb}", "data": data}, AdviceEvent)
    return Message(topics.advice_events, 0, None, msgspec.json.encode(event))
