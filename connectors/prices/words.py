"""What people write about a price: its currency, unit and way to buy."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from connectors.prices.currencies import CURRENCIES, with_codes
from schemas.records.prices import Purchase


def meanings(phrases: dict[str, str]) -> dict[str, str]:
    """Turns {meaning: "a phrase, another"} round. Phrases are looked up with their spaces taken out."""
    return {
        phrase.replace(" ", ""): meaning for meaning, each in phrases.items() for phrase in each.split(",")
    }


_PER = meanings(
    {
        "node": "node, nodes, instance, machine, server, host, vm, knoten",
        "gpu": "gpu, gpus, card, accelerator",
    }
)
_PERIODS = meanings(
    {
        "hour": "hour, hours, hourly, hr, hrs, h, stunde, std, heure, horaire, hora, ora, uur",
        "month": "month, months, monthly, mo, mth, monat, mois, mes",
        "year": "year, yearly, annual, annum, yr, jahr",
        "week": "week, weekly",
        "day": "day, daily, tag, jour",
        "minute": "minute, min",
        "second": "second, sec",
    }
)
_PURCHASES: dict[Purchase, str] = {
    "on-demand": "on ?demand|pay as you go|payg",
    "spot": "spot|preemptible|low priority",
    "committed": "committed|commitment|reserved|reservation|owned|on prem(ises?)?"
    "|savings plan|capacity block|cud|ri",
}
_TERM = re.compile(r"\b[1-5] ?(y|yr|yrs|year|years)\b")  # of a commitment, and not the price's period
_PRICE_WORDS = {"price", "prices", "pricing", "rate", "cost", "costs", "amount", "preis", "prix", "precio"}
_FILLERS = {"per", "pro", "par", "por", "je", "in", "an", "a", "unit", "net", "list", "excl", "ex", "vat"}
_WORD = re.compile(r"(?:\b(?:us|ca?|au?|r|s|hk|nz))?\$|[€£¥￥₹₩₪%]|[^\W_]+")


class PriceTerms(NamedTuple):
    """What a heading or a cell says about a price."""

    currencies: frozenset[str]  # codes, or shared signs
    per: frozenset[str]
    periods: frozenset[str]
    purchases: frozenset[Purchase]
    names_a_price: bool
    rest: tuple[str, ...]  # the words that were not understood


def words_of(text: str) -> list[str]:
    return _WORD.findall(re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", text).lower())


@lru_cache(maxsize=1024)
def terms_of(text: str) -> PriceTerms:
    phrase, purchases = " ".join(words_of(with_codes(text))), set()
    for purchase, pattern in _PURCHASES.items():
        phrase, count = re.subn(rf"\b({pattern})\b", "", phrase)
        purchases |= {purchase} if count else set()
    words = (_TERM.sub("", phrase) if "committed" in purchases else phrase).split()
    known = CURRENCIES, _PER, _PERIODS, _PRICE_WORDS, _FILLERS
    return PriceTerms(
        currencies=_meant(words, CURRENCIES),
        per=_meant(words, _PER),
        periods=_meant(words, _PERIODS),
        purchases=frozenset(purchases),
        names_a_price=not _PRICE_WORDS.isdisjoint(words),
        rest=tuple(word for word in words if not any(word in each for each in known)),
    )


def _meant(words: Iterable[str], vocabulary: dict[str, str]) -> frozenset[str]:
    return frozenset(vocabulary[word] for word in words if word in vocabulary)
