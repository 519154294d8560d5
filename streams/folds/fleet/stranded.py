"""Opens, updates and closes the events of stranded jobs, and keeps the open hour's stranded time."""

from collections.abc import Collection
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import Struct
from msgspec.json import encode
from msgspec.structs import asdict, replace

from common.times import MINUTE_MS
from schemas.events.cloudevents import envelope
from schemas.events.stranded import (
    CloseReason,
    NoLongerStranded,
    Stranded,
    StrandedClosed,
    StrandedEvent,
    StrandedOpened,
    StrandedUpdated,
)
from schemas.records.objects import key_of
from streams.folds.fleet.statements import Stranding
from streams.folds.fleet.waiting import StrandedClaim

FIGURES_EVERY_MS = 15 * MINUTE_MS

_WHY_CLOSED: dict[CloseReason, str] = {
    "placed": "it has been placed",
    "gone": "it is no longer waiting",
    "fits": "there is room for it",
    "shortage": "too few GPUs are free",
    "launching": "a node is on its way",
    "held": "it would not be admitted if there were room",
}
_CAUSE = attrgetter("cause", "level", "quota_blocked", "never_fits")
_FIGURES = attrgetter(
    "requested_gpus", "free_gpus", "largest_fit_gpus", "cost_per_hour", "unmodelled", "awaits"
)


def _is_news(job: Stranded, earlier: Stranded) -> bool:
    """Whether its cause or its plans have changed."""
    if _CAUSE(job) != _CAUSE(earlier):
        return True
    return (job.unblock != earlier.unblock or job.moves != earlier.moves) and _plans(job) != _plans(earlier)


def _plans(job: Stranded) -> tuple[list[str], list[tuple[str, str]]]:
    return [each.pod_uid for each in job.unblock], [(each.pod_uid, each.to_node) for each in job.moves]


def _digest(job: Stranded) -> int:
    return crc32(encode(_FIGURES(job)))


class StrandedJobs(Struct):
    open: dict[str, Stranded] = {}  # by UID, as last assessed
    told: dict[str, tuple[int, int]] = {}  # by UID: when the last event was, and a digest of its figures
    due_ms: dict[str, int] = {}  # by UID, for those whose figures have changed since

    def tell(
        self, verdicts: dict[str, Stranded | CloseReason], placed: Collection[str], cluster: str, end_ms: int
    ) -> list[StrandedEvent]:
        """Closings come first, so that a subscriber never sees two open for one name."""
        events: list[StrandedEvent] = []
        for uid, last in sorted(self.open.items()):
            reason = verdicts.get(uid, "placed" if uid in placed else "gone")
            if not isinstance(reason, Stranded):
                del self.open[uid]
                self.told.pop(uid, None)
                summary = f"{key_of(last.namespace, last.name)} is no longer stranded: {_WHY_CLOSED[reason]}."
                closed = NoLongerStranded(**asdict(replace(last, summary=summary)), reason=reason)
                events.append(StrandedClosed(**_head(StrandedClosed, last, cluster, end_ms), data=closed))
        self.due_ms = {}
        for uid, job in verdicts.items():
            if not isinstance(job, Stranded):
                continue
            earlier = self.open.get(uid)
            job = self.open[uid] = replace(job, since=earlier.since) if earlier else job
            if earlier and not _is_news(job, earlier):
                told_ms, digest = self.told.get(uid) or self.told.setdefault(uid, (0, _digest(earlier)))
                if digest == _digest(job):
                    continue
                if end_ms < told_ms + FIGURES_EVERY_MS:
                    self.due_ms[uid] = told_ms + FIGURES_EVERY_MS
                    continue
            kind = StrandedUpdated if earlier else StrandedOpened
            events.append(kind(**_head(kind, job, cluster, end_ms), data=job))
            self.told[uid] = end_ms, _digest(job)
        return events

    def has_due(self, end_ms: int) -> bool:
        return any(due_ms <= end_ms for due_ms in self.due_ms.values())


def _head(kind: type[StrandedEvent], job: Stranded, cluster: str, end_ms: int) -> dict[str, Any]:
    return envelope(kind, job.uid, key_of(job.namespace, job.name), end_ms, cluster)


class StrandedTime(Struct):
    claims: dict[str, list[StrandedClaim]] = {}  # by node, as last assessed
    hour: dict[str, list[Stranding]] = {}  # by node

    def extend(self, start_ms: int, end_ms: int) -> None:
        """A job strands nothing before it exists."""
        for node, claims in self.claims.items():
            spans = self.hour.setdefault(node, [])
            cuts = {
                start_ms,
                end_ms,
                *(claim.since_ms for claim in claims if start_ms < claim.since_ms < end_ms),
            }
            for from_ms, to_ms in pairwise(sorted(cuts)):
                cards = _total(tuple([each.cards for each in claims if each.since_ms <= from_ms]))
                if spans and (spans[-1].end_ms, spans[-1].cards) == (from_ms, cards):
                    spans[-1].end_ms = to_ms
                else:
                    spans.append(Stranding(from_ms, to_ms, cards))


@lru_cache(maxsize=1024)  # fractions are slow, and the same few come up
def _total(cards: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    return sum((Fraction(*each) for each in cards), Fraction(0)).as_integer_ratio()
