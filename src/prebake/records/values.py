"""Helpers for the JSON-like values that records hold."""

import json
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from prebake.errors import BadRecord, printable

T = TypeVar("T")

_MOST_SHARED = 1024
_shared: dict[int, tuple[Any, dict[Hashable, Any]]] = {}  # by id; it holds each value, so that none takes its id


def share(values: Iterable[Any]) -> None:
    """Register values that many chats hold and none changes, such as a list of tools, for `remembered`."""
    if len(_shared) > _MOST_SHARED:
        _shared.clear()
    for value in values:
        _shared.setdefault(id(value), (value, {}))


def remembered(make: Callable[..., T], value: Any, *arguments: Hashable) -> T:
    """Return `make(value, *arguments)`. The result is cached if the value has been registered with `share`."""
    if (entry := _shared.get(id(value))) is None:
        return make(value, *arguments)
    if (key := (make, *arguments)) not in entry[1]:
        entry[1][key] = make(value, *arguments)
    made: T = entry[1][key]
    return made


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple) and not value)


def from_json(value: Any, openers: str | tuple[str, ...] = ("[", "{")) -> Any:
    """The list or the object that a text holds as JSON, as a CSV cell may. Any other value comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(openers):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_list(value: Any) -> list[Any] | None:
    """A list, also one that a CSV cell holds as JSON or that a transform gave as an array."""
    if isinstance(value, str):
        value = from_json(value, "[")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else None


def first_item(value: Any) -> Any:
    """The first item of a list, or else the value itself."""
    return value[0] if isinstance(value, list) and value else value


def excerpt(value: Any) -> str:
    text = value if isinstance(value, str) else repr(value)
    return '"' + printable(" ".join(text[:40].split())) + ('..."' if len(text) > 40 else '"')


def parse_json(text: str, what: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise BadRecord(f"{what} should be JSON, not {excerpt(text)}") from None


def fields(value: Any, what: str) -> dict[str, Any]:
    """An object's keys in lower case, without those that are null."""
    if not isinstance(value, dict):
        raise BadRecord(f"{what} should be an object, not {excerpt(value)}")
    return {str(key).lower(): item for key, item in value.items() if item is not None}


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    if isinstance(value, list):
        return [without_nulls(item, keep) for item in value]
    return value


def strings_in(value: Any) -> list[str]:
    """All the strings in a value, keys too, in no particular order."""
    strings: list[str] = []
    _gather_strings([value], strings)
    return strings


def _gather_strings(values: Iterable[Any], strings: list[str]) -> None:
    for value in values:
        if isinstance(value, str):
            strings.append(value)
        elif isinstance(value, dict):
            _gather_strings((*value, *value.values()), strings)
        elif isinstance(value, list):
            _gather_strings(value, strings)


def map_strings(value: Any, change: Callable[[str], str], keys: bool = False) -> Any:
    """A copy of a value with each of its strings changed. With `keys`, those of its objects are changed too."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(k, change) if keys else k: map_strings(item, change, keys) for k, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, keys) for item in value]
    return value
