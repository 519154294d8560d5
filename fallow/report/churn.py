"""How much of each removal of a node has lasted. One that is launched again has saved nothing since."""

from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from common.times import MINUTE_MS, parse_time
from schemas.events.consolidation import KARPENTER, ConsolidationCompleted
from schemas.events.ledger import LedgerNode, LedgerStatement


class _Launch(NamedTuple):
    at_ms: int
    node: str
    uid: str
    cards: int


class Launches:
    """GPU nodes, as the ledger first shows them."""

    def __init__(self) -> None:
        self._by_uid: dict[str, _Launch] = {}
        self._pools: dict[str, str] = {}  # by node UID. Node groups count as one, as in the ledger's savings.

    def add(self, message: object) -> None:
        if isinstance(message, LedgerNode):
            self._pools[message.data.node_uid] = message.data.labels.get("karpenter.sh/nodepool", "")
        elif isinstance(message, LedgerStatement):
            for each in message.data.capacity:
                if each.node_uid not in self._by_uid:
                    launch = _Launch(parse_time(each.start), message.data.node, each.node_uid, each.cards)
                    self._by_uid[each.node_uid] = launch

    def lasting_shares(self, removals: Iterable[ConsolidationCompleted]) -> dict[str, Fraction]:
        """By attempt. A launch brings back as many cards as it has, of its pool's latest removal first."""
        waiting = sorted(removals, key=lambda each: parse_time(each.data.since), reverse=True)
        shares = {each.data.attempt: Fraction(1) for each in waiting}
        replaced: dict[str | None, list[range]] = defaultdict(list)  # when a node's name meant a replacement
        for each in waiting:
            for successor in each.data.replacements:
                during_ms = range(parse_time(each.data.since) - MINUTE_MS, parse_time(each.time))
                replaced[successor.node].append(during_ms)
        away: dict[str, list[tuple[str, int]]] = defaultdict(list)  # by pool: attempts, with their cards
        for launch in sorted(self._by_uid.values()):
            while waiting and parse_time(waiting[-1].data.since) < launch.at_ms:
                gone = waiting.pop().data
                # One that was swapped at no saving, as for drift, has left no gap.
                if gone.saving_per_hour != "0" or not gone.replacements:
                    pool = (gone.node_pool or "") if gone.autoscaler == KARPENTER else ""
                    away[pool].append((gone.attempt, gone.gpus or 1))
            if any(launch.at_ms in during_ms for during_ms in replaced.get(launch.node, ())):
                continue
            gaps, cards = away[self._pools.get(launch.uid, "")], Fraction(launch.cards)
            while gaps and cards:
                attempt, its_cards = gaps[-1]
                back = min(cards, shares[attempt] * its_cards)
                shares[attempt], cards = shares[attempt] - back / its_cards, cards - back
                if not shares[attempt]:
                    gaps.pop()
        return shares
