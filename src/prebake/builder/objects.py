"""A recipe from Python may hold what no file can: records in place of paths, and a function as its transform."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from prebake.errors import UsageError
from prebake.recipe.held_out import reads_validation_paths
from prebake.recipe.load import build_recipe
from prebake.recipe.schema import Recipe

_UNSPILLED = "records"  # stands for a source's paths while its settings are checked
_HELD_OUT = "validation_records"


def as_recipe(given: Any) -> Any:
    """What `prepare` or `stream` was given, or a recipe with one source if that was records."""
    if _is_path(given) or (isinstance(given, list | tuple) and all(map(_is_path, given))):
        return given
    from prebake.readers import memory

    if isinstance(given, Mapping):
        is_records = memory.has_splits(given)
    elif memory.is_library_table(given) or not memory.can_hold_records(given):
        is_records = True  # if it can hold none, their reader says what is wrong
    else:  # paths may come in any collection too, so the first item decides
        first = list(islice(given, 1))
        given = chain(first, given) if isinstance(given, Iterator) else given
        is_records = not any(map(_is_path, first))
    return {"sources": [{"records": given}]} if is_records else given


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def build_with_objects(
    written: Mapping[str, Any], folder: str, place: str, overrides: Mapping[str, Any], output: str | None
) -> Recipe:
    """As `build_recipe`. Functions are pickled, and records are copied to files once all else is right."""
    listed = written.get("sources")
    items = list(listed) if isinstance(listed, list | tuple) and all(isinstance(s, Mapping) for s in listed) else []
    transforms = [{**written, **item, **overrides}.get("transform") for item in items]
    if (held_out := {**written, **overrides}.get(_HELD_OUT)) is not None:
        if len(items) > 1:
            raise UsageError(f"{place}: there are several sources. Put {_HELD_OUT} under the one that they belong to.")
        items = [{**item, _HELD_OUT: held_out} for item in items]
    written, overrides = _without(written, _HELD_OUT), _without(overrides, _HELD_OUT)
    if not any(map(callable, transforms)) and not any("records" in item or _HELD_OUT in item for item in items):
        return build_recipe(written, folder, place, overrides)

    from prebake.builder.spill import with_spilled
    from prebake.records.transform.code import FUNCTION
    from prebake.records.transform.functions import pickle_function

    pickled = {id(function): pickle_function(function) for function in transforms if callable(function)}
    plain = []
    for item, transform in zip(items, transforms, strict=True):
        named = FUNCTION.format(pickled[id(transform)].name) if callable(transform) else transform
        plain.append({**_without(item, "records", _HELD_OUT), "transform": named})
        if item.get(_HELD_OUT) is not None:
            _check_held_out({**written, **item, **overrides}, place, output)
        if "records" in item:
            if item.get("paths") or item.get("dataset") or output is None:
                raise UsageError(f"{place}: records are given from Python, and take the place of paths or a dataset.")
            plain[-1]["paths"] = [_UNSPILLED]
    top = {**_without(written, "transform"), "sources": plain}
    recipe = build_recipe(top, folder, place, _without(overrides, "transform"))
    sources, functions, written_as = [], {}, iter(zip(items, transforms, strict=True))
    for number, source in enumerate(recipe.sources):
        if reads_validation_paths(recipe.sources, number):
            sources.append(source)
            continue
        item, transform = next(written_as)
        if callable(transform):
            functions[source.name] = pickled[id(transform)]
        holds_out_files = reads_validation_paths(recipe.sources, number + 1)
        sources += with_spilled(source, item, output, holds_out_files) if output else [source]
    return replace(recipe, sources=tuple(sources), functions=functions)


def _check_held_out(source: Mapping[str, Any], place: str, output: str | None) -> None:
    if output is None or _is_path(source[_HELD_OUT]):
        raise UsageError(f"{place}: {_HELD_OUT} are given from Python. Name files in validation_paths.")
    if other := next((key for key in ("validation_paths", "prepared") if source.get(key)), None):
        raise UsageError(f"{place}: a source cannot have both {_HELD_OUT} and {other}. Remove one of them.")


def _without(values: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in keys}
