"""Text as every message writes it: counts, lists, and other people's text made safe for a terminal."""

from collections.abc import Iterable


def counted(count: float, noun: str) -> str:
    """With at most two decimals, and none that are not needed."""
    figure = f"{count:,.2f}".rstrip("0").removesuffix(".")
    return f"{figure} {noun}{'s' * (figure != '1')}"


def first_few(items: Iterable[object], most: int = 5) -> str:
    """Such as `a, b and 3 more`."""
    names = list(map(str, items))
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def printable(text: str) -> str:
    """Shows control characters, such as an escape sequence in an annotation, as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
