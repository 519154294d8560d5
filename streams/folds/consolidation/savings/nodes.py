"""A GPU node, the pods that actions took from it, and whether that is why it went."""

from fractions import Fraction

from msgspec import Struct, field

from common.times import MINUTE_MS
from schemas.records.objects import NodeInfo, NodePool
from streams.folds.consolidation.budgets import Budgets
from streams.folds.consolidation.savings.facts import NodeRemoved, PodSeen
from streams.folds.consolidation.savings.meters import Kind, SavingRate

OBEYS_WITHIN_MS = 30 * MINUTE_MS  # a pod that begins to stop any later was not stopped by the action
_SOON_MS = 15 * MINUTE_MS  # beyond the autoscaler's wait, for it to decide
_NOTICES_MS = 2 * MINUTE_MS  # beyond its wait, by when it has had its chance


class Vacated(Struct, kw_only=True, omit_defaults=True):
    """The place of a pod that an action covers. Times of 0 have not come."""

    spell: str
    acted_ms: int
    wait_ms: int  # the autoscaler's
    kept_node: bool  # the node would have stayed without the action
    cards: str
    stopped_ms: int = 0  # when the pod began to terminate
    freed_ms: int = 0
    disturbed_ms: int = 0  # when other GPU work on the node next came, or ended by itself
    ended_ms: int = 0  # when the action stopped counting


class SavingsNode(Struct, kw_only=True, omit_defaults=True):
    host: NodeInfo
    pool: str  # Karpenter's
    pod_event_ms: int = field(name="stirred_ms")  # when a pod last came or went, other than by an action
    is_spare: bool = False
    removal: NodeRemoved | None = None
    vacated: dict[str, Vacated] = {}  # by pod UID, oldest first

    def vacate(self, pod: PodSeen, spell: str, acted_ms: int, pool: NodePool | None) -> None:
        group = self.host.group
        wait_ms = (pool and pool.consolidate_after_ms) or (group.wait_ms if group else 0)
        self.vacated[pod.uid] = Vacated(
            spell=spell,
            acted_ms=acted_ms,
            wait_ms=wait_ms,
            kept_node=self._is_kept(pool, wait_ms, acted_ms),
            cards=str(pod.cards_on(self.host)),
        )

    def _is_kept(self, pool: NodePool | None, wait_ms: int, now_ms: int) -> bool:
        """An autoscaler that may move pods must have had its chance to, and let it pass."""
        if pool and pool.consolidate_after_ms is None:
            return False
        if pool and pool.policy == "WhenEmpty":
            return True
        chance_ms = now_ms - _NOTICES_MS
        is_free = not pool or Budgets(pool, (), chance_ms).opening_ms("underutilized", chance_ms) == chance_ms
        return is_free and not self.is_spare and self.pod_event_ms + wait_ms <= chance_ms

    def disturb(self, now_ms: int) -> None:
        """GPU work has come, or ended by itself. What follows is no longer the actions' doing."""
        self.pod_event_ms = now_ms
        for each in self.vacated.values():
            each.disturbed_ms = each.disturbed_ms or now_ms

    def note_stop(self, uid: str, now_ms: int) -> None:
        """A GPU pod no longer keeps the node."""
        place = self.vacated.get(uid)
        if place and not place.ended_ms and now_ms <= place.acted_ms + OBEYS_WITHIN_MS:
            place.stopped_ms = now_ms
        else:
            self.vacated.pop(uid, None)
            self.disturb(now_ms)

    def free(self, place: Vacated, cards: Fraction, came_ms: int, now_ms: int) -> None:
        """The pod may have sat on cards that were released before it came. None is released twice."""
        place.cards = str(cards)
        for earlier in self.vacated.values():
            if 0 < earlier.freed_ms <= came_ms and not earlier.ended_ms:
                reused = min(cards, Fraction(earlier.cards))
                earlier.cards, cards = str(Fraction(earlier.cards) - reused), cards - reused
        place.freed_ms = now_ms

    def rate(self, kind: Kind, cards: Fraction) -> SavingRate:
        price = self.host.price
        if price is None:
            return SavingRate(kind, self.host.name, str(cards), None, None, list_price=False)
        per_hour = Fraction(price.node_hour) * cards / self.host.cards
        return SavingRate(kind, self.host.name, str(cards), str(per_hour), price.currency, price.list_price)

    def scale_down(self) -> NodeRemoved | None:
        """Of a node that has gone: its removal by an autoscaler, if that stopped a payment."""
        host, price = self.host, self.host.price
        if price.committed if price else host.reserved:
            return None
        return self.removal

    def shares(self, decided_ms: int) -> dict[str, Fraction]:
        """By spell, each action's part in the node's removal. Empty unless actions caused it."""
        stopped = [each for each in self.vacated.values() if 0 < each.stopped_ms <= decided_ms]
        standing = [each for each in stopped if not 0 < each.ended_ms <= decided_ms]
        if not any(_led_to(each, decided_ms) for each in standing):
            return {}
        if max(stopped, key=lambda each: each.stopped_ms) not in standing:
            return {}
        cards: dict[str, Fraction] = {}
        for each in standing:
            cards[each.spell] = cards.get(each.spell, Fraction(0)) + Fraction(each.cards)
        total = sum(cards.values())
        return {spell: its / total for spell, its in cards.items() if its}


def _led_to(place: Vacated, decided_ms: int) -> bool:
    is_soon = not place.freed_ms or decided_ms <= place.freed_ms + place.wait_ms + _SOON_MS
    return place.kept_node and is_soon and not 0 < place.disturbed_ms < decided_ms
