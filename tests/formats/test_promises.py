"""No published schema changes in a way that would break a subscriber, or a message that is kept."""

from typing import Annotated, Literal

import msgspec
import pytest
from msgspec import Meta, defstruct

from tests.formats.promises import breaches, current_promises, promises_of, read_baseline

FIELDS = {
    "pod": str,
    "gpus": float,
    "count": Annotated[int, Meta(ge=0)],
    "team": str | None,
    "reason": Literal["active", "gone"],
    "devices": list[str],
    "labels": dict[str, int],
    "standby": (bool, False),
}


def struct(name, fields, **options):
    """A tuple is a type and its default. None leaves the field out."""
    listed = [(key, *(kind if isinstance(kind, tuple) else [kind])) for key, kind in fields.items() if kind]
    return defstruct(name, listed, **{"kw_only": True} | options)


def schemas(
    name="Data", tags=("opened", "closed"), row=("a", "b"), topics=("idle",), strict=False, **changes
):
    row_type = struct("Row", {key: {"a": int, "b": str, "c": (int, 0)}[key] for key in row}, array_like=True)
    data = struct(name, FIELDS | {"row": row_type} | changes, forbid_unknown_fields=strict)
    first, *others = (struct(tag.title(), {"data": data}, tag=tag) for tag in tags)
    for other in others:
        first |= other
    return dict.fromkeys(topics, msgspec.json.schema(first))


def breaches_by(**changes):
    baseline = {path: promise.text for path, promise in promises_of(schemas()).items()}
    return breaches(baseline, promises_of(schemas(**changes)))


def test_the_schemas_keep_their_promises():
    baseline = read_baseline()
    assert "events.idle.v1<fallow.idle.opened>.data.pod" in baseline
    assert breaches(baseline, current_promises()) == []


BREAKING = {
    "a removed field": ({"pod": None}, "data.pod: was string, required, and is gone"),
    "a removed optional field": ({"standby": None}, "data.standby"),
    "a renamed field": ({"pod": None, "pod_name": (str, "")}, "data.pod:"),
    "another type": ({"pod": int}, "and is integer"),
    "a narrower type": ({"gpus": int}, "data.gpus"),
    "no longer null": ({"team": str}, "data.team"),
    "now null": ({"pod": str | None}, "and is null or string"),
    "a new bound": ({"pod": Annotated[str, Meta(max_length=63)]}, "maxLength=63"),
    "a tighter bound": ({"count": Annotated[int, Meta(ge=1)]}, "minimum=1"),
    "a dropped bound": ({"count": int}, "data.count"),
    "a removed value": ({"reason": Literal["active", "left"]}, 'reason="gone"'),
    "text that becomes an enum": ({"pod": Literal["a", "b"]}, "and is enum"),
    "an enum that becomes text": ({"reason": str}, "was enum"),
    "other items": ({"devices": list[int]}, "data.devices[]"),
    "other values in a map": ({"labels": dict[str, str]}, "data.labels{}"),
    "no longer required": ({"pod": (str, "")}, "data.pod"),
    "now required": ({"standby": bool}, "data.standby"),
    "a new required field": ({"node": str}, "data.node: is new and required"),
    "another default": ({"standby": (bool, True)}, "default true"),
    "unknown fields refused": ({"strict": True}, "additionalProperties=false"),
    "a row in another order": ({"row": ("b", "a")}, "data.row[0]"),
    "a removed event type": ({"tags": ("opened",)}, "idle<closed>"),
    "a renamed topic": ({"topics": ("unused",)}, "idle: was tagged"),
}
HARMLESS = {
    "an optional field": {"node": (str, "")},
    "an optional object with required fields": {"owner": (struct("Owner", {"kind": str}) | None, None)},
    "a value": {"reason": Literal["active", "gone", "changed"]},
    "the end of a row": {"row": ("a", "b", "c")},
    "an event type": {"tags": ("opened", "updated", "closed")},
    "a topic": {"topics": ("idle", "jobs")},
    "a class's name": {"name": "Finding"},
    "a description": {"pod": Annotated[str, Meta(description="Its name.")]},
}


@pytest.mark.parametrize("change", BREAKING)
def test_a_breaking_change_is_caught(change):
    changes, words = BREAKING[change]
    assert words in "\n".join(breaches_by(**changes))


@pytest.mark.parametrize("change", HARMLESS)
def test_an_addition_is_permitted(change):
    assert schemas(**HARMLESS[change]) != schemas()
    assert breaches_by(**HARMLESS[change]) == []
