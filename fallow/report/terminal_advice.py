"""Prints advice. No line is broken, so that a command can be copied."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from rich.console import Console
from rich.text import Text

from common.times import MINUTE_MS
from common.words import counted, printable
from fallow.report import advice as words
from fallow.report.words import NO_BREAK, format_length
from schemas.events.advice import Advice, Item, PoolUse, Review, Target

_BLOCKS, _ASCII_BLOCKS = " ▁▂▃▄▅▆▇█", " .,:-=+*#"
_MOST_BLOCKS = 56
_INDENT = "   "


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(legible(console, text.replace(NO_BREAK, " ")), style), soft_wrap=True)


def legible(console: Console, text: str) -> str:
    return printable(text.replace("≈", "~") if console.options.ascii_only else text)


def heading(console: Console, text: str) -> None:
    console.print()
    say(console, text, "bold")


def print_first_things(advice: Advice, console: Console) -> None:
    if first := words.in_reading_order(advice.items)[: words.FIRST]:
        heading(console, "What to do first")
    for number, item in enumerate(first, 1):
        say(console, f"{number}. {words.title_of(item)}. {words.why_of(item)}.")
        say(console, _INDENT + _worth_and_risk(item))
    console.print()
    for sentence in words.outlook_of(advice):
        say(console, sentence)


def print_items(items: Sequence[Item], console: Console) -> None:
    for number, item in enumerate(items, 1):
        heading(console, f"{number}. {words.title_of(item)}")
        say(console, _INDENT + _worth_and_risk(item))
        facts = {
            "Why": item.summary,
            "Evidence": words.evidence_of(item),
            "Risk": item.risk_reason,
            "Team": item.team,
            "Person": item.person,
            "Id": item.id,
        }
        _print_facts(facts, console)
        _print_change(item.change, console)


def print_target(target: Target, review: Review, console: Console) -> None:
    heading(console, target.summary)
    if review.bill_per_month and target.wanted_per_month:
        is_listed = any(pool.list_price for pool in review.pools)
        bill, wanted = (
            words.marked(each, review.currency, is_listed=is_listed)
            for each in (review.bill_per_month, target.wanted_per_month)
        )
        say(console, f"The GPU nodes cost {bill} a month, and the target is {wanted}.")
    for sentence in words.too_short(review):
        say(console, sentence)
    if target.items:
        heading(console, f"First change these workloads. {words.FREED_IS_NOT_SAVED}")
    print_items(target.items, console)
    for number, step in enumerate(target.steps, len(target.items) + 1):
        heading(console, f"{number}. Give back {counted(step.nodes, 'node')} of the pool {step.pool}")
        saving = words.marked(step.saving_per_month or "0", target.currency, is_listed=step.list_price)
        say(console, f"{_INDENT}Saves {saving} a month off the bill. {step.risk.capitalize()} risk.")
        _print_facts({"After": ", ".join(step.needs), "Risk": step.risk_reason}, console)
        _print_change(step.change, console)


def _print_facts(facts: Mapping[str, str | None], console: Console) -> None:
    for name, fact in facts.items():
        if fact:
            say(console, f"{_INDENT}{name + ':':<10}{fact}")


def _print_change(change: str, console: Console) -> None:
    for line in change.split("\n"):
        say(console, _INDENT + line, "cyan")


def print_pools(pools: Sequence[PoolUse], currency: str | None, console: Console) -> None:
    if pools:
        heading(console, "Pools")
    blocks = _ASCII_BLOCKS if console.options.ascii_only else _BLOCKS
    for pool in pools:
        say(console, f"{pool.name}, {words.cost_of(pool, currency)}. {words.use_of(pool, currency)}")
        most, steps = max(pool.size_gpus, default=0) or 1, -(-len(pool.size_gpus) // _MOST_BLOCKS) or 1
        step = format_length(steps * pool.step_minutes * MINUTE_MS)
        for name, gpus in (("size", pool.size_gpus), ("held", pool.held_gpus), ("busy", pool.busy_gpus)):
            shares = (min(1, fmean(gpus[at : at + steps]) / most) for at in range(0, len(gpus), steps))
            drawn = "".join(blocks[max(share > 0, round(share * (len(blocks) - 1)))] for share in shares)
            scale = f" {step} a step" * (name == "size")
            say(console, f"{_INDENT}{name} |{drawn}|{scale}")


def _worth_and_risk(item: Item) -> str:
    return f"{' '.join(words.worth_of(item))}. {item.risk.capitalize()} risk."
