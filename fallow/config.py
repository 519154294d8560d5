"""Loads the settings: one YAML file, then overrides from the environment."""

import re
from collections.abc import Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import inspect

from common.errors import FallowError
from common.times import Duration
from schemas.settings.config import Settings

ENV_PREFIX = "FALLOW_"
MAX_CONFIG_BYTES = 16 * 1024 * 1024
_NEVER_LEFT_OUT = {"dashboard": ("enabled", "edit_policies")}  # other roles go by these
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_SERVICE_LINK = re.compile(r"_(PORT(_\d+(_[A-Z]+){1,2})?|SERVICE_HOST|SERVICE_PORT(_[A-Z0-9]+)+)$")
_EXPECTED = {
    "Expected `object`": "expected a mapping of keys to values",
    "Expected `array`": "expected a list",
    "Expected `bool`": "expected true or false",
    "Expected `int`": "expected a whole number",
    "Expected `float`": "expected a number",
    "Expected `str`": "expected text",
    "Invalid decimal string": "expected a plain number with a decimal point, such as 1.006",
    "Object missing required field": "needs the key",
}


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text, for the setting's own type to read. So a price stays exact, and the
    label value `8` or `true` stays a label value."""

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_scalar(self, node: Any) -> str:
        """JSON escapes an emoji as two halves, which PyYAML leaves apart. One half alone is an error."""
        return super().construct_scalar(node).encode("utf-16-le", "surrogatepass").decode("utf-16-le")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen:  # YAML would silently keep the last
                raise yaml.MarkedYAMLError(
                    problem=f"the key {name} is given twice", problem_mark=key.start_mark
                )
            seen.add(name)
            if name == "dry_run_channel" and value.value == "":  # people would hear of the dry run
                problem = f"{name} is empty. Give a channel's id, not its name: # starts a comment"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def load_settings(
    path: Path | None,
    environment: Mapping[str, str],
    brokers: str | None = None,
    *,
    without: Collection[str] = (),
) -> Settings:
    """`brokers` is the --kafka option, which outranks both the file and the environment.

    The sections `without` are left at their defaults, so that nobody needs secrets that they will not use.
    """
    document = _read(path) if path else {}
    origins = {}
    for name, keys in _overrides(environment):
        _set(document, keys, _env_value(name, keys, environment[name]))
        origins[".".join(keys)] = name
    if brokers:
        _set(document, ["kafka", "brokers"], brokers)
    for section in without:
        own, kept = document.pop(section, None), _NEVER_LEFT_OUT.get(section, ())
        if kept and isinstance(own, dict):
            document[section] = {key: own[key] for key in kept if key in own}
    try:
        _tidy(document, inspect.type_info(Settings), "")
        return msgspec.convert(document, Settings, strict=False, dec_hook=_duration)
    except ValueError as error:
        reason, _, place = str(error).partition(" - at `")
        key = place.rpartition("$")[2].strip("`.")
        for words, plainer in _EXPECTED.items():
            reason = re.sub(re.escape(words.removesuffix("`")) + r"(?: \| null)?`?", plainer, reason)
        reason = re.sub(
            r"text matching regex '\^\[A-Za-z0-9\].*", "text of letters, digits, dots and dashes", reason
        )
        reason = re.sub(r"text matching regex '\^\[A-Z\]\{3\}.*", "a currency's code, such as EUR", reason)
        origin = next((name for keys, name in origins.items() if _overlap(key, keys)), path or "settings")
        raise FallowError(f"{origin}: {key + ': ' if key else ''}{reason.split(', got `')[0]}") from None


def _overlap(first: str, second: str) -> bool:
    """Whether one dotted key is the other, or lies within it."""
    return all(a == b for a, b in zip(re.split(r"[.\[]", first), second.split("."), strict=False))


def read_small(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise FallowError(f"cannot read the {what} {path}: {error.strerror}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise FallowError(f"{path} is larger than {MAX_CONFIG_BYTES // 2**20} MiB")
    return data


def _read(path: Path) -> dict[str, Any]:
    data = read_small(path, "config")
    document = _parse(data, str(path))
    if not isinstance(document, dict | None):
        raise FallowError(f"{path}: expected a mapping of keys to values, such as `cluster: lab`")
    return document or {}


def _parse(data: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise FallowError(f"{origin}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FallowError(f"{origin}: not YAML in UTF-8: {error}") from None
    except (AttributeError, LookupError):  # PyYAML's way to say so
        raise FallowError(f"{origin}: not valid YAML: a value is not what its !! tag says") from None


def _overrides(environment: Mapping[str, str]) -> Iterator[tuple[str, list[str]]]:
    """FALLOW_KAFKA__BROKERS sets kafka.brokers."""
    for name in sorted(environment):
        first, *rest = name.removeprefix(ENV_PREFIX).lower().split("__")
        # Others share the prefix: Kubernetes sets FALLOW_PORT for a Service named fallow.
        near = get_close_matches(first, Settings.__struct_fields__, cutoff=0.8)
        meant = rest or near or first.partition("_")[0] in Settings.__struct_fields__
        if name.startswith(ENV_PREFIX) and meant and not _SERVICE_LINK.search(name):
            yield name, [first, *rest]


def _env_value(name: str, keys: list[str], text: str) -> Any:
    """Only a list or a mapping is read as YAML. A password may hold any character."""
    info: inspect.Type | None = inspect.type_info(Settings)
    for key in keys:
        info = _fields(info).get(key)
    is_text = not isinstance(_required(info), inspect.ListType | inspect.DictType | inspect.StructType)
    return (text or None) if is_text else _parse(text, name)


def _set(document: dict[str, Any], keys: list[str], value: Any) -> None:
    for key in keys[:-1]:
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    document[keys[-1]] = value


def _tidy(value: Any, info: inspect.Type | None, place: str) -> None:
    """Drops keys that are left empty, and refuses unknown keys and choices with a suggestion."""
    kinds = info.types if isinstance(info, inspect.UnionType) else (info,)
    choices = [str(each) for kind in kinds if isinstance(kind, inspect.LiteralType) for each in kind.values]
    lists = [kind for kind in kinds if isinstance(kind, inspect.ListType)]
    if isinstance(value, str) and choices and value not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(choices)} - at `${place}`")
    if isinstance(value, list) and lists:
        for index, item in enumerate(value):
            _tidy(item, lists[0].item_type, f"{place}[{index}]")
    elif isinstance(value, dict) and (fields := _fields(info)):
        for key in list(value):
            if key not in fields:
                near = get_close_matches(str(key).lower(), fields, n=1)
                hint = f"Did you mean {near[0]}?" if near else f"The keys here are {', '.join(fields)}."
                raise ValueError(f"unknown key. {hint} - at `${place}.{key}`")
            if value[key] is None:
                del value[key]
            else:
                _tidy(value[key], fields[key], f"{place}.{key}")


def _required(info: inspect.Type | None) -> inspect.Type | None:
    return info.types[0] if isinstance(info, inspect.UnionType) else info


def _fields(info: inspect.Type | None) -> dict[str, inspect.Type]:
    info = _required(info)
    return (
        {field.encode_name: field.type for field in info.fields}
        if isinstance(info, inspect.StructType)
        else {}
    )


def _duration(_kind: type, value: object) -> Duration:
    return Duration.parse(str(value))
