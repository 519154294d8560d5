"""A node's open hour, kept exactly."""

from copy import copy
from math import gcd

from msgspec import Struct, field
from msgspec.structs import replace

from schemas.events.ledger import State
from schemas.records.fleet import Account, CardCount, HourTally, NodeTerms, Tenant, TermsSpan, Vacancy
from schemas.records.lifecycle import MOST_NODE_PARTS, MOST_PIECES, Node
from streams.cluster.recount import recounted


def terms_of(node: Node, pieces: int = 1) -> NodeTerms:
    """Each unit of each pool can be split into that many `pieces`."""
    return NodeTerms(
        node_uid=node.uid,
        cards=node.cards,
        parts_per_card=pieces * node.parts_per_card,
        price=node.price,
        provider_id=node.provider_id,
        capacity_type=node.capacity_type,
        instance_type=node.instance_type,
        region=node.region,
        node_pool=node.node_pool,
        gpu_model=node.gpu_model,
    )


class Books(Struct):
    """Two tallies: the node's own time, and that time by account. They must agree."""

    start_ms: int
    end_ms: int = 0
    terms: list[TermsSpan] = field(default_factory=list)
    part_ms: dict[Account, int] = field(default_factory=dict)
    vacancies: list[Vacancy] = field(default_factory=list)  # when the free time was, so it can be stranded

    def extend(self, terms: NodeTerms, start_ms: int, end_ms: int) -> None:
        if self.end_ms == start_ms and self.terms and (last := self.terms[-1]).terms == terms:
            last.end_ms = end_ms
        else:
            self.terms.append(TermsSpan(start_ms, end_ms, terms))
        self.end_ms = end_ms

    def add(
        self, terms: NodeTerms, tenant: Tenant | None, state: State, estimated: bool, part_ms: int
    ) -> None:
        if part_ms:
            account = Account(terms, tenant, state, estimated)
            self.part_ms[account] = self.part_ms.get(account, 0) + part_ms

    def add_free(self, terms: NodeTerms, estimated: bool, parts: int, start_ms: int, end_ms: int) -> None:
        if parts:
            self.add(terms, None, "free", estimated, parts * (end_ms - start_ms))
            self._vacate(start_ms, end_ms, Account(terms, None, "free", estimated), parts)

    def absorb(self, other: "Books", start_ms: int, end_ms: int) -> None:
        """Takes in the books of one stretch of this length, as if it had been at this time."""
        self.extend(other.terms[0].terms, start_ms, end_ms)
        own = self.part_ms
        for account, part_ms in other.part_ms.items():
            own[account] = own.get(account, 0) + part_ms
        for vacancy in other.vacancies:
            self._vacate(start_ms, end_ms, vacancy.account, vacancy.parts)

    def share_accounts(self, other: "Books") -> None:
        """Uses the very objects that `other` does, so that it can absorb these without comparing them."""
        own = {account: account for account in other.part_ms}.get
        self.part_ms = {own(account, account): part_ms for account, part_ms in self.part_ms.items()}
        for vacancy in self.vacancies:
            vacancy.account = own(vacancy.account, vacancy.account)

    def restated(self, node: Node) -> "Books":
        """The hour so far, had the node's count not been a guess.

        With fewer cards, every account keeps its share of the node. Further cards were unavailable.
        """
        books, changes = Books(self.start_ms), {}
        for span in self.terms:
            terms, _ = changes[span.terms] = _restated(span.terms, node)
            books.extend(terms, span.start_ms, span.end_ms)
            further = max(0, terms.cards - span.terms.cards) * terms.parts_per_card
            books.add(terms, None, "unavailable", False, further * (span.end_ms - span.start_ms))
        for account, part_ms in self.part_ms.items():
            terms, factor = changes[account.terms]
            books.add(terms, account.tenant, account.state, account.estimated, part_ms * factor)
        for vacancy in self.vacancies:
            terms, factor = changes[vacancy.account.terms]
            account = replace(vacancy.account, terms=terms)
            books._vacate(vacancy.start_ms, vacancy.end_ms, account, vacancy.parts * factor)
        return books

    def _vacate(self, start_ms: int, end_ms: int, account: Account, parts: int) -> None:
        last = self.vacancies[-1] if self.vacancies else None
        if last and last.end_ms == start_ms and last.parts == parts and last.account == account:
            last.end_ms = end_ms
        else:
            self.vacancies.append(Vacancy(start_ms, end_ms, account, parts))

    def tally(
        self, time_ms: int, cluster: str, node: str, *, provisional: bool, repeats: bool = False
    ) -> HourTally:
        return HourTally(
            time_ms=time_ms,
            cluster=cluster,
            node=node,
            provisional=provisional,
            start_ms=self.start_ms,
            end_ms=self.end_ms,
            terms=list(map(copy, self.terms)),
            part_ms=list(self.part_ms.items()),
            vacancies=list(map(copy, self.vacancies)),
            repeats=repeats,
        )


def _restated(terms: NodeTerms, node: Node) -> tuple[NodeTerms, int]:
    """With the node's count, and how many of the new parts each of the old ones is."""
    fewer = min(terms.cards, node.cards)
    common = gcd(terms.cards, fewer)
    parts_per_card = terms.parts_per_card * terms.cards // common
    if terms.node_uid != node.uid or node.cards * parts_per_card > MOST_NODE_PARTS * MOST_PIECES:
        return terms, 1
    price = recounted(replace(node, cards=terms.cards, price=terms.price), CardCount(node.cards)).price
    return replace(terms, cards=node.cards, parts_per_card=parts_per_card, price=price), fewer // common
