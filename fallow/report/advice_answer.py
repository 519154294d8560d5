"""What `fallow advise` answers: the advice, or the part of it that was asked for."""

from fractions import Fraction
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from rich.console import Console

from common.words import counted, first_few
from fallow.offline.advise import Advised
from fallow.report import advice as words
from fallow.report.terminal import print_table
from fallow.report.terminal_advice import (
    heading,
    print_first_things,
    print_items,
    print_pools,
    print_target,
    say,
)
from schemas.events.advice import Advice, ClosedItem, Item, Lead, Review, Target, WorkloadEvidence
from streams.advice.target import reach


class Wanted(NamedTuple):
    namespaces: list[str]
    teams: list[str]
    percent: float | None

    @property
    def is_filtered(self) -> bool:
        return bool(self.namespaces or self.teams)

    def takes(self, each: Item | Lead) -> bool:
        return (not self.namespaces or each.namespace in self.namespaces) and (
            not self.teams or each.team in self.teams
        )


class Answer(Struct):
    cluster: str
    simulated: bool
    items: list[Item]  # the largest `per_month` first
    review: Review
    dismissed: list[ClosedItem]
    target: Target | None
    notes: list[str]


def answer_of(advised: Advised, cluster: str, wanted: Wanted) -> Answer:
    advice, review, notes = advised.advice, advised.advice.review, advised.notes
    items = list(filter(wanted.takes, advice.items))
    if wanted.is_filtered:
        used = {
            pool
            for each in items
            if isinstance(each.evidence, WorkloadEvidence)
            for pool in each.evidence.pools
        }
        review = replace(
            review,
            pools=[pool for pool in review.pools if pool.name in used],
            leads=list(filter(wanted.takes, review.leads)),
            taken=[each for each in review.taken if wanted.takes(each.item)],
        )
        notes = [*_left_out(advice.items, items), *notes]
    dismissed = list(filter(wanted.takes, advice.dismissed))
    target = reach(advice, Fraction(str(wanted.percent)) / 100) if wanted.percent else None
    return Answer(cluster, advised.is_simulated, items, review, dismissed, target, notes)


def _left_out(items: list[Item], kept: list[Item]) -> list[str]:
    """With the names that there are, in case one was mistyped."""
    if len(items) == len(kept):
        return []
    note = f"The filter leaves out {counted(len(items) - len(kept), 'item')}."
    names = {"Teams": {each.team for each in items}, "Namespaces": {each.namespace for each in items}}
    for kind, found in names.items():
        if not kept and any(found):
            note += f" {kind} that have one: {first_few(sorted(filter(None, found)), 10)}."
    return [note]


def print_answer(answer: Answer, console: Console) -> None:
    review = answer.review
    if answer.simulated:
        say(console, "SIMULATED DATA: this fleet does not exist.", "bold yellow")
    say(console, f"Advice for cluster {answer.cluster}, from {review.since} to {review.until}", "dim")
    if answer.target:
        print_target(answer.target, review, console)
    else:
        _print_all(answer, console)
    if notes := words.marks_of(answer.items) + answer.notes:
        console.print()
    for note in notes:
        say(console, note)


def _print_all(answer: Answer, console: Console) -> None:
    review = answer.review
    print_first_things(Advice(answer.items, review), console)
    print_items(words.in_reading_order(answer.items), console)
    print_pools(review.pools, review.currency, console)
    lists = {
        "Worth a look, but not proved": [lead.summary for lead in review.leads],
        "Dismissed": [f"{item.id} ({item.note})" for item in answer.dismissed],
    }
    for title, lines in lists.items():
        if lines:
            heading(console, title)
        for line in lines:
            say(console, f"- {line}")
    if review.taken:
        print_table(words.taken_table(review), console)
