"""Tells which commitment a line is the fee of, or may be covered by, where the cloud bills the two apart."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

import msgspec

from connectors.bills.lines import Pool
from connectors.bills.rows import BillRow

# Such as USE2-CapacityBlockFee:p5.48xlarge. The prefix of us-east-1 may be left out.
_AWS_USAGE = re.compile(r"(?:(\w+)-)?\w+:([a-z][\w-]*\.\w+)")
_AWS_RESERVATION = re.compile(r"\bcr-[0-9a-z]+")
_GOOGLE_GPU = re.compile(r"nvidia (?:tesla )?(.+?) (?:gpu|\()")
_GOOGLE_SERIES = re.compile(r"\b(?!v1)[a-z]\d[a-z]?\b")
_GOOGLE_RESOURCES = {"cpu": r"\b(cpu|cores?)\b", "ram": r"\bram\b", "ssd": r"\bssd\b"}
_GOOGLE_CREDITS: dict[str, Literal["resources", "spend"]] = {
    "COMMITTED_USAGE_DISCOUNT": "resources",
    "COMMITTED_USAGE_DISCOUNT_DOLLAR_BASE": "spend",
}
_CREDITS_AS_JSON = "Export it as TO_JSON_STRING(x_Credits), or use Parquet."


class _Credit(msgspec.Struct):
    amount: Decimal
    type: str | None = None


class Credits(NamedTuple):
    """Those that Google has netted into a line."""

    is_any: bool = False
    covered: Decimal = Decimal(0)
    pool: Pool | None = None


def is_block_fee(usage_type: str) -> bool:
    return "capacityblockfee" in usage_type.lower()


@lru_cache(4096)
def block_pool(usage_type: str) -> Pool | None:
    found = _AWS_USAGE.fullmatch(usage_type.lower())
    return Pool("block", found[1] or "use1", found[2]) if found else None


def reservation_id(*ids: str) -> str:
    found = _AWS_RESERVATION.search(" ".join(ids).lower())
    return found[0] if found else ""


def google_fee(description: str, resource: str, region: str) -> Pool | None:
    """Such as "Commitment v1: A2 Cpu in Americas for 1 Year"."""
    text = description.lower()
    if not (text.startswith(("commitment v1", "commitment:", "commitment -")) or "_commitments/" in resource):
        return None
    return Pool("spend") if "dollar based" in text else _google_pool(text, region)


def google_credits(row: BillRow, description: str, region: str) -> Credits:
    if (text := row.text("x_Credits")) in ("", "[]"):
        return Credits()
    try:
        credits = msgspec.json.decode(text.lower(), type=list[_Credit])
    except (ValueError, RecursionError):
        credits = None
    if credits is None or not all(
        each.amount.is_finite() and each.amount.adjusted() < 24 for each in credits
    ):
        raise row.error(f"x_Credits: {text!r:.60} is not a list of credits. {_CREDITS_AS_JSON}")
    committed = [each for each in credits if (each.type or "").upper() in _GOOGLE_CREDITS and each.amount < 0]
    if not committed:
        return Credits(any(each.amount for each in credits))
    kind = _GOOGLE_CREDITS[(min(committed, key=lambda each: each.amount).type or "").upper()]
    pool = Pool(kind) if kind == "spend" else _google_pool(description.lower(), region)
    return Credits(True, -sum((each.amount for each in committed), Decimal(0)), pool)


def require_credits(row: BillRow) -> None:
    """For a line that a commitment has covered. Without its credit it would seem to be free."""
    if "x_Credits" not in row.cells:
        raise row.error(
            f"a commitment covers this line, so the column x_Credits is needed. {_CREDITS_AS_JSON}"
        )


@lru_cache(4096)
def _google_pool(text: str, region: str) -> Pool:
    if gpu := _GOOGLE_GPU.search(text):
        return Pool("resources", region.lower(), gpu[1], "gpu")
    resource = next((name for name, words in _GOOGLE_RESOURCES.items() if re.search(words, text)), "")
    series = _GOOGLE_SERIES.search(text)
    return Pool("resources", region.lower(), series[0] if series else "n1", resource)  # N1's fees name none
