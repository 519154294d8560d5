"""The CloudEvents attributes that every event gets."""

from typing import Any

from schemas.cloudevents import CloudEvent, event_source
from schemas.ids import derive_id
from schemas.times import format_time


def envelope(
    kind: type[CloudEvent], about: object, subject: str, end_ms: int, cluster: str
) -> dict[str, Any]:
    """`about` is whatever tells this event from others of its type in the same minute."""
    return {
        "id": derive_id(cluster, kind.type_name(), about, end_ms),
        "source": event_source(cluster),
        "subject": subject,
        "time": format_time(end_ms),
    }
