"""Splits JSON, JSON Lines and YAML files into documents. A broken one costs no other."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from connectors.recording.files import TextFile

Documents = Iterator[tuple[int, Any]]  # each with the line on which it starts

MOST_ALIASED_VALUES = 1_000_000

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_YAML_BREAK = re.compile(r"^(?=---(?:\s|$))", re.MULTILINE)
_YamlLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def json_documents(file: TextFile) -> Documents:
    return _json_values(file, file.text(), 1)


def jsonl_documents(file: TextFile) -> Documents:
    """One to a line, or indented over several, as `kubectl get --watch -o json` prints them."""
    gathered: list[str] = []
    first = 0
    for number, line in enumerate(file.lines(), 1):
        if gathered and line.startswith("{"):
            yield from _json_values(file, "".join(gathered), first)
            gathered = []
        if gathered:
            gathered.append(line)
        elif line.rstrip() == "{":
            gathered, first = [line], number
        else:
            yield from _json_values(file, line, number)
    yield from _json_values(file, "".join(gathered), first)


def yaml_documents(file: TextFile) -> Documents:
    line = 1
    for text in _YAML_BREAK.split(file.text()):
        try:
            if (document := yaml.load(text, _YamlLoader)) is not None:
                _check_size(document, len(text) + MOST_ALIASED_VALUES)
                yield line, document
        except yaml.MarkedYAMLError as error:
            file.reject(
                line + (error.problem_mark.line if error.problem_mark else 0), f"not YAML: {error.problem}"
            )
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            file.reject(line, f"not YAML: {error}")
        except (AttributeError, LookupError):  # PyYAML's way to say so
            file.reject(line, "not YAML: a value is not what its !! tag says")
        line += text.count("\n")


def _check_size(document: Any, most_values: int) -> None:
    """With aliases, a few lines can hold themselves, or stand for billions of values."""
    unseen = [document]
    while unseen:
        if isinstance(value := unseen.pop(), dict | list):
            unseen += value.values() if isinstance(value, dict) else value
            if (most_values := most_values - len(value)) < 0:
                raise ValueError(f"its aliases stand for more than {MOST_ALIASED_VALUES:,} values")


def _json_values(file: TextFile, text: str, line: int) -> Documents:
    decode = json.JSONDecoder().raw_decode
    counted = end = 0
    while match := _NOT_SPACE.search(text, end):
        start = match.start()
        line += text.count("\n", counted, start)
        counted = start
        try:
            document, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            end = text.find("\n{", start) % (len(text) + 1)  # the next document, or the end
            reason, at = (error.msg, error.pos) if isinstance(error, json.JSONDecodeError) else (error, start)
            last = start + len(text[start : min(at + 1, end)].rstrip())
            file.reject(line + text.count("\n", start, last), f"not JSON: {reason}", text[start:end])
        else:
            yield line, document
