"""Nodes that actions let go, and how much of each the launches since have brought back."""

from fractions import Fraction

from msgspec import Struct

from streams.folds.consolidation.node_identity import NodeIdentities
from streams.folds.consolidation.savings.facts import NodeRemoved
from streams.folds.consolidation.savings.meters import SavingRate


class Launch(Struct):
    node: str
    uid: str
    pool: str
    launched_ms: int
    cards: str  # that have not yet ended a saving

    def is_replacement(self, identities: NodeIdentities) -> bool:
        """One is netted off the nodes that it replaces, and brings nothing back."""
        machine = identities.with_uid(self.node, self.uid)
        claim = machine and identities.claims.get(machine.claim)
        return bool(machine and (machine.replaces or (claim and claim.replaces)))


class Departure(Struct):
    removal: NodeRemoved
    acted_ms: int  # of its first action. A node that is launched after that may be in its place.
    pool: str  # empty for a node group, since those often differ only by zone
    gross_cards: int
    currency: str | None
    shares: dict[str, str]  # by spell: what part of the removal still counts

    def rate(self, spell: str) -> SavingRate:
        removal, share = self.removal, Fraction(self.shares[spell])
        per_hour = None if removal.per_hour is None else str(Fraction(removal.per_hour) * share)
        cards = str(Fraction(removal.cards) * share)
        return SavingRate("realised", removal.node, cards, per_hour, self.currency, removal.list_price)

    def take_back(self, launch: Launch, identities: NodeIdentities) -> None:
        """Uses the launch up, as far as it takes. The actions lose in proportion."""
        is_related = self.pool in ("", launch.pool) and launch.launched_ms >= self.acted_ms
        if not is_related or launch.is_replacement(identities):
            return
        # A node that gave way to one with as many cards is measured by its own.
        cards = max(Fraction(self.removal.cards), Fraction(0)) or Fraction(self.gross_cards)
        away = cards * sum(map(Fraction, self.shares.values()), Fraction(0))
        back = min(away, Fraction(launch.cards))
        launch.cards = str(Fraction(launch.cards) - back)
        self.shares = {
            spell: str(Fraction(share) * (1 - back / away))
            for spell, share in self.shares.items()
            if back < away
        }
