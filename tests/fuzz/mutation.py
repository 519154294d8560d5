"""Makes a few small changes to a valid input, so that most of it still gets past the first check."""

import copy
import json
import re
from contextlib import suppress
from functools import reduce
from operator import getitem
from random import Random

WHOLE_NUMBERS = (
    0,
    1,
    -1,
    2,
    7,
    8,
    100,
    1025,
    10**6,
    86_400_000,
    2**31 - 1,
    2**31,
    10**13 - 1,
    10**15,
    2**63,
    2**64,
    10**30,
)
FLOATS = (0.0, -0.0, 0.5, 1.0, 7.5, -1.5, 5e-324, 1e15, 1e308)
NUMERALS = (
    *map(str, WHOLE_NUMBERS + FLOATS),
    *("NaN", "inf", "-Inf", "1e999", "1e-999", "1e999999999", "0x10", "1_0", "+1", "1,5", "1.", ".5", "00"),
    *("9" * 40, "9" * 400, "9" * 5000, "0." + "0" * 40 + "1", "\u0663", "\u00b2", "1\n", "200%", "5Ei", "1n"),
)
TIMES = (
    *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "9999-12-31"),
    *("1970-01-01T00:00:00Z", "2286-11-20T17:46:39Z", "2026-09-17T15:00:00Z", "2026-02-30", "2026-W38"),
    *("0s", "0.001s", "999999999d", "999999999h", "Never", "* * 31 2 *", "*/0 * * * *", "@daily"),
)
WORDS = ("", " ", "/", "a/b/c", "*", "[", "{}", "%s", "\0", "\n", "\ufeff", "\u0130", "\ud83d", "x" * 70_000)
SYNTAX = (
    *"\"'\\,;:=(){}[]<>#&*!|-.\t\r\n \0",
    "\r\n",
    "  ",
    "---\n",
    "\u2028",
    "\x85",
    "\ufeff",
    "!!bool ",
    "&a ",
    "*a ",
)
OTHER_TYPES = (None, True, 0, 1.5, "", "x", [], [[]], [None], {}, {"": {}})

_TOKEN = re.compile(r"[\w.+:-]+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d+[smhd]\Z|.* \* ")


class Mutator:
    def __init__(self, seed):
        self.rng = Random(seed)
        self.edits = []  # in words, for the report of a finding
        self._borrowed = []  # the places of another document

    def text(self, text, most=3):
        for _ in range(self.rng.randint(1, most)):
            start, end, new = self._splice(text)
            self._note(f"after {text[max(0, start - 40) : start]!a}", text[start:end], new)
            text = text[:start] + new + text[end:]
        return text

    def data(self, text, most=3):
        """As `text`, but the bytes need not be UTF-8."""
        data = self.text(text, most).encode(errors="surrogatepass")
        return self.damage(data) if self.rng.random() < 0.1 else data

    def damage(self, data):
        at = self.rng.randrange(len(data) + 1)
        new = bytes([self.rng.randrange(256)]) + data[at + 1 :] if self.rng.random() < 0.7 else b""
        self._note(f"from byte {at}", data[at : at + 1], new[:1])
        return data[:at] + new

    def document(self, document, most=3):
        """A value mostly keeps its type, since a wrong type is what a decoder is sure to catch."""
        root = [copy.deepcopy(document)]
        for _ in range(self.rng.randint(1, most)):
            places = list(_places(root[0], ()))
            if not places:
                break
            path, parent, key = self.rng.choice(places)
            old, luck = parent[key], self.rng.random()
            if luck < 0.1:
                del parent[key]
                self._note(path, old, "nothing")
            elif luck < 0.15 and isinstance(parent, dict):
                new = self._string(key, places)
                parent[new] = parent.pop(key)
                self._note(path, "its key", new)
            else:
                parent[key] = copy.deepcopy(self._value(old, key, places))
                self._note(path, old, parent[key])
        return root[0]

    def some_of(self, documents, most, is_valid=bool):
        """Changes that `is_valid` refuses are mostly taken back, as they reach none of the code behind it."""
        documents, rng = list(documents), self.rng
        for _ in range(rng.randint(1, most)):
            index, other, luck = rng.randrange(len(documents)), rng.choice(documents), rng.random()
            edits_before, self._borrowed = len(self.edits), list(_places(other, ()))
            self.edits.append(f"in document {index}, {json.dumps(documents[index]):.100}")
            if luck < 0.05:
                self._note("all", "it", other)
                changed = {index: other}
            elif luck < 0.5:
                changed = self._in_all_alike(documents, index)
            else:
                changed = {index: self.document(documents[index], 1)}
            if all(map(is_valid, changed.values())) or rng.random() < 0.05:
                documents = [changed.get(each, document) for each, document in enumerate(documents)]
            else:
                del self.edits[edits_before:]
        return documents

    def _in_all_alike(self, documents, index):
        """One change in each document that has the same value there, so that no later one undoes it."""
        places = list(_places(documents[index], ()))
        if not places:
            return {}
        path, parent, key = self.rng.choice(places)
        old, changed = parent[key], {}
        self._note(("in all alike", *path), old, new := self._value(old, key, places))
        for each, document in enumerate(documents):
            with suppress(LookupError, TypeError):
                if reduce(getitem, path, document) == old:
                    changed[each] = copy.deepcopy(document)
                    reduce(getitem, path[:-1], changed[each])[key] = new
        return changed

    def _value(self, old, key, places):
        rng = self.rng
        if rng.random() < 0.07:
            return rng.choice(OTHER_TYPES)
        match old:
            case bool():
                return not old
            case int():
                near = (old - 1, old + 1, old * 2, old - 180_000, old + 180_000, old + 3_600_000)
                return rng.choice(rng.choice([WHOLE_NUMBERS, near]))
            case float():
                return rng.choice(FLOATS)
            case str():
                return self._string(old, places)
            case list():
                return rng.choice([[], old * 2, old[::-1], old[:1] * 50, old[1:]])
        return rng.choice([{}, *(parent[other] for _, parent, other in places if other == key)])

    def _string(self, old, places):
        rng, luck = self.rng, self.rng.random()
        if luck < 0.3:  # names that clash, and references to the wrong thing
            values = [parent[key] for _, parent, key in places + self._borrowed]
            return rng.choice([old, *(each for each in values if isinstance(each, str))])
        if luck < 0.75:
            return rng.choice(TIMES if _DATE.match(old) else NUMERALS if old[:1].isdigit() else WORDS)
        start, end, new = self._splice(old)
        return old[:start] + new + old[end:]

    def _splice(self, text):
        """A stretch of the text, and what to put there."""
        rng, luck = self.rng, self.rng.random()
        at = rng.randrange(len(text) + 1)
        if luck < 0.3 and (number := _NUMBER.search(text, at) or _NUMBER.search(text)):
            return *number.span(), rng.choice(NUMERALS)
        if luck < 0.6 and (tokens := list(_TOKEN.finditer(text, max(0, at - 500), at + 500))):
            token, own = rng.choice(tokens), [each[0] for each in tokens]
            return *token.span(), rng.choice(
                TIMES if _DATE.match(token[0]) else rng.choice([WORDS, own, own])
            )
        if luck < 0.75:
            return at, at + rng.randint(0, 1), rng.choice(SYNTAX)
        if luck < 0.8:  # deep nesting, and patterns that backtrack
            return at, at, rng.choice([*SYNTAX, text[at : at + 4]]) * rng.choice([300, 30_000])
        if luck < 0.9:
            start, end = text.rfind("\n", 0, at) + 1, text.find("\n", at) + 1 or len(text)
            return (
                start,
                end,
                rng.choice(["", text[start:end] * 2, *rng.choices(text.splitlines(True) or [""])]),
            )
        return at, at + rng.choice([1, 5, 50, len(text)]), ""

    def _note(self, place, old, new):
        self.edits.append(f"{place!s:.200}: {old!a:.80} became {new!a:.80}")


def _places(value, path):
    """Each value within, as its path, its parent and its key there."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), value, key
        yield from _places(item, (*path, key))
