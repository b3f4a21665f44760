"""Read a recipe from a YAML file, a dict or a list of input paths, with overrides on top."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any

from msgspec.structs import replace

from prebake import files
from prebake.errors import StorageError, UsageError
from prebake.recipe.held_out import with_validation_sources
from prebake.recipe.schema import Recipe, RowSettings, Source
from prebake.recipe.values import check_keys, check_stages, convert

RecipeLike = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]

ROW_KEYS = RowSettings.__struct_fields__
CHOOSING_KEYS = ("where", "exclude", "by")  # the row settings that choose documents
_NOT_KEYS = ("sources", "rows", "folder", "functions", "warnings")
RUN_KEYS = tuple(key for key in Recipe.__struct_fields__ if key not in _NOT_KEYS)
_BORROWING_KEYS = ("name", "weight", "prepared", "source", "version")
_SOURCE_KEYS = tuple(key for key in Source.__struct_fields__ if key != "guessed")
SOURCE_DEFAULT_KEYS = tuple(key for key in _SOURCE_KEYS if key not in (*_BORROWING_KEYS, "paths"))
TOP_KEYS = (*RUN_KEYS, *ROW_KEYS, *SOURCE_DEFAULT_KEYS)
_TEST_SET_KEYS = (
    *("name", "paths", "dataset", "config", "split", "revision", "limit", "format", "encoding", "delimiter", "quoting"),
    *("document_per", "max_record_size", "text", "prompt", "messages"),
)


def is_recipe_file(path: str) -> bool:
    return path.lower().endswith((".yaml", ".yml"))


def read_recipe(recipe: RecipeLike) -> tuple[dict[str, Any], str, str]:
    """The recipe as written, the folder where its relative paths start, and its name for messages."""
    if isinstance(recipe, Mapping):
        return dict(recipe), os.getcwd(), "recipe"
    try:
        paths = [os.fspath(path) for path in ([recipe] if isinstance(recipe, str | os.PathLike) else recipe)]
    except TypeError:
        raise UsageError(
            f"The {type(recipe).__name__} given holds both paths and other things.\n"
            "Give paths alone, or a recipe with one source for the paths and one for the records."
        ) from None
    recipes = [path for path in paths if is_recipe_file(path)]
    if len(paths) == 1 and (written := _json_recipe(files.absolute(paths[0]))):
        return written, os.getcwd(), files.display(paths[0])
    if not recipes:
        return {"sources": [{"paths": paths}]}, os.getcwd(), "settings"
    if len(paths) > 1:
        raise UsageError(
            f"{files.censored(recipes[0])} is a recipe, and cannot stand beside other inputs. "
            "List them under its sources."
        )
    from prebake.recipe.yaml_file import read_yaml  # a run without a recipe file does not wait for PyYAML

    path = files.absolute(paths[0])
    folder = os.getcwd() if files.is_remote(path) else os.path.dirname(path)
    return read_yaml(path), folder, files.display(path)


def build_recipe(written: Mapping[str, Any], folder: str, place: str, overrides: Mapping[str, Any]) -> Recipe:
    """Check a recipe as `read_recipe` gave it, and fill in its defaults.

    An override wins over the top level and over every source. Its relative paths start at the working directory.
    """
    if "paths" in written:
        raise UsageError(f"{place}: paths belong to a source, as in\n  sources:\n    - paths: [data/*.jsonl]")
    check_keys(written, (*TOP_KEYS, "sources"), place)
    check_keys(overrides, TOP_KEYS, "settings")
    overrides = _anchored(overrides, os.getcwd())
    top = {**_anchored(written, folder), **overrides}
    if top.get("tokenizer") in (None, ""):
        raise UsageError(f"{place}: no tokenizer is named. Pass --tokenizer NAME, or set the recipe's tokenizer key.")
    listed = top.get("sources")
    if not isinstance(listed, list | tuple) or not listed or not all(isinstance(item, Mapping) for item in listed):
        raise UsageError(f"{place}: sources must be a list such as\n  sources:\n    - paths: [data/*.jsonl]")

    if top.get("validation_paths") and len(listed) > 1:
        raise UsageError(f"{place}: there are several sources. Put validation_paths under the one that they belong to.")

    sources: list[Source] = []
    warnings: dict[str, list[str]] = {}
    for number, item in enumerate(listed, 1):
        item, passes = {key: value for key, value in item.items() if key != "repeat"}, item.get("repeat")
        if shared := _only(item, (*RUN_KEYS, *ROW_KEYS)):
            raise UsageError(f"{place}: {next(iter(shared))} holds for all sources. Move it to the top level.")
        values = {**_only(top, SOURCE_DEFAULT_KEYS), **_anchored(item, folder), **_only(overrides, SOURCE_DEFAULT_KEYS)}
        if item.get("prepared"):  # it stays as it was made, whatever holds for the others
            values = _anchored(item, folder)
            if extra := [key for key in values if key in Source.__struct_fields__ and key not in _BORROWING_KEYS]:
                raise UsageError(
                    f"{place}: a prepared source is used as it was made, so it takes no {extra[0]}.\n"
                    "Remove that key, or set it in the recipe of that dataset."
                )
        values["name"] = str(values.get("name") or ("data" if len(listed) == 1 else f"source-{number}"))
        if passes is not None and "repeat" not in overrides:  # it is a row setting, since it changes no token
            top["repeat"] = {**top.get("repeat", {}), values["name"]: passes}
        check_keys(values, _SOURCE_KEYS, own_place := f'{place}, source "{values["name"]}"')
        sources.append(convert(values, Source, own_place))
        if item.get("validation") == 1 and sources[-1].validation < 1:
            warnings[values["name"]] = [
                f'The recipe holds out all of source "{values["name"]}", but the setting validation='
                f"{sources[-1].validation:g} overrides that, and moves the rest of it into training. "
                "To keep a validation file out of training, name it in the validation_paths of another source."
            ]
    _check_sources(sources, place)
    sources = with_validation_sources(sources)
    given = overrides if "decontaminate" in overrides else written
    top["decontaminate"] = _test_sets(given.get("decontaminate"), os.getcwd() if given is overrides else folder, place)
    if "dedupe_threshold" in top and top.get("dedupe") != "near":
        raise UsageError(f"{place}: dedupe_threshold needs dedupe: near. Set that, or remove the threshold.")
    rows = convert(_only(top, ROW_KEYS), RowSettings, place)
    check_stages(rows, [source.name for source in sources], place)
    for source in (source for source in sources if not source.prepared and source.weight != 0):
        if where := rows.where.get(source.name) if isinstance(rows.where, dict) else rows.where:
            from prebake.recipe.where import Where  # it imports NumPy

            Where(where).check_names(source.name, source.keep)
    recipe = convert({**_only(top, RUN_KEYS), "sources": sources, "rows": rows, "folder": folder}, Recipe, place)
    return replace(recipe, warnings=warnings)


def _test_sets(given: Any, folder: str, place: str) -> list[Source]:
    """The value of `decontaminate` as sources. Each item is a path, or has some of the keys of a source."""
    test_sets = []
    for item in given if isinstance(given, list | tuple) else [given] * (given is not None):
        if not isinstance(item, str | os.PathLike | Mapping) or (isinstance(item, Mapping) and "records" in item):
            raise UsageError(
                f"{place}: decontaminate takes files and hub datasets, and not records or a {type(item).__name__}.\n"
                'Save the items to a file, as with dataset.to_json("test.jsonl"), and name that.'
            )
        values = _anchored(item if isinstance(item, Mapping) else {"paths": [item]}, folder)
        check_keys(values, _TEST_SET_KEYS, f"{place}, decontaminate")
        split = {"split": "test"} if values.get("dataset") else {}
        test_sets.append(convert({"name": "", **split, **values}, Source, f"{place}, decontaminate"))
    # Hits are counted by name, so gsm8k/test.jsonl and math/test.jsonl must not both be "test.jsonl".
    choices = [_names_for(test_set) for test_set in test_sets]
    uses = Counter(name for names in choices for name in names)
    return [
        replace(test_set, name=next((name for name in names if uses[name] == 1), names[0]))
        for test_set, names in zip(test_sets, choices, strict=True)
    ]


def _names_for(test_set: Source) -> list[str]:
    """What a test set could be called, the shortest first."""
    if test_set.name:
        return [test_set.name]
    if test_set.dataset:
        return list(accumulate(filter(None, [test_set.dataset, test_set.config, test_set.split]), "{} {}".format))
    parts = files.without_query(files.redact(test_set.paths[0])).rstrip("/").split("/")
    return list(accumulate(reversed(parts), "{1}/{0}".format))


def _json_recipe(path: str) -> dict[str, Any] | None:
    """The fms-hf-tuning data config in a .json file, or None if the file is ordinary input."""
    if not files.unsealed(path).lower().endswith(".json"):
        return None
    try:
        head = files.read(path, 0, 2**20)
        written = json.loads(head) if b'"data_paths"' in head else None
    except (FileNotFoundError, StorageError, ValueError, RecursionError):  # reading it as input will say what is wrong
        return None
    return written if isinstance(written, dict) and "datasets" in written else None


def _only(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}


def _anchored(values: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """The same values with local paths made absolute."""
    anchored = dict(values)
    for key in ("paths", "validation_paths", "transform_files"):
        paths = [values[key]] if isinstance(values.get(key), str | os.PathLike) else values.get(key)
        if isinstance(paths, list | tuple):
            anchored[key] = [files.absolute(p, folder) if isinstance(p, str | os.PathLike) else p for p in paths]
    if isinstance(lender := values.get("prepared"), str | os.PathLike) and lender:
        anchored["prepared"] = files.join(files.absolute(lender, folder))  # without a slash at its end
    for key in ("image_folder", "exclude"):
        if isinstance(path := values.get(key), str | os.PathLike) and path:
            anchored[key] = files.absolute(path, folder)
    if isinstance(entries := values.get("exclude"), list | tuple):
        anchored["exclude"] = [_anchored_entry(entry, folder) for entry in entries]
    for key in ("tokenizer", "chat_template"):  # each is a path only if there is such a file
        if isinstance(value := values.get(key), str | os.PathLike) and value:
            path = files.absolute(value, folder)
            anchored[key] = path if files.is_remote(path) or os.path.exists(path) else os.fspath(value)
    return anchored


def _anchored_entry(entry: Any, folder: str) -> Any:
    """An entry of `exclude` such as ./web/a.jsonl:3 is read in other folders too. Without that file it may be an id."""
    if not (isinstance(entry, str) and entry.startswith(("./", "../"))):
        return entry
    path = files.absolute(entry, folder)
    return path if os.path.isfile(path) or os.path.isfile(path.rpartition(":")[0]) else entry


def _check_sources(sources: list[Source], place: str) -> None:
    names = [source.name for source in sources]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f'{place}: two sources are named "{name}". Give each its own name.')
    unweighted = [source.name for source in sources if source.weight is None]
    if unweighted and len(unweighted) < len(sources):
        raise UsageError(f'{place}: source "{unweighted[0]}" has no weight. Give one to every source, or to none.')
    if not unweighted and not 0 < sum(source.weight or 0 for source in sources) < float("inf"):
        raise UsageError(f"{place}: the weights must be finite, and at least one above 0.")
