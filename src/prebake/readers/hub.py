"""A Hugging Face dataset's files, by config and split, chosen as the `datasets` library chooses them."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import msgspec
import yaml

from prebake import files
from prebake.errors import DataError, UsageError, printable, suggestion
from prebake.files import FileInfo
from prebake.files.addresses import WILDCARD, is_dot_name, matches
from prebake.files.remote import at_commit
from prebake.readers import converted
from prebake.readers.names import label_of
from prebake.readers.splits import SPLIT_WORDS, split_meant
from prebake.recipe.schema import Source
from prebake.recipe.yaml_file import load_yaml

_NOT_DATA = ("README.md", "config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SHARDED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_EDGE = "[-._ 0-9]"
_IN_FOLDER_NAME = tuple(f"{before}%s{after}/" for before in ("(?:^|/)", _EDGE) for after in ("", f"{_EDGE}[^/]*"))
_IN_FILE_NAME = tuple(f"{before}%s{_EDGE}[^/]*$" for before in ("(?:^|/)", _EDGE))
_PREFERRED = ("parquet", "arrow", "jsonl", "json", "csv", "tsv", "text")


class _Split(msgspec.Struct):
    split: str | int
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float
    data_files: str | list[str | _Split] | dict[str, str | list[str]] | None = None
    data_dir: str | None = None
    default: bool = False

    def patterns(self) -> dict[str, list[str]]:
        """The patterns of each split's files."""
        written = self.data_files or []
        if isinstance(written, dict):
            written = [_Split(*item) for item in written.items()]
        patterns: dict[str, list[str]] = {}
        for item in [written] if isinstance(written, str) else written:
            entry = _Split("train", item) if isinstance(item, str) else item
            patterns.setdefault(str(entry.split), []).extend(
                [entry.path] if isinstance(entry.path, str) else entry.path
            )
        return patterns


def repository_of(source: Source) -> str:
    """The address of a source's dataset, with its revision as written."""
    name = source.dataset or ""
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name):
        shown = files.display_value(name)
        raise UsageError(f"{shown} is not the name of a Hugging Face dataset.\nWrite it like owner/name.")
    return f"hf://datasets/{name}@{(source.revision or 'main').replace('/', '%2F')}"


def list_dataset(source: Source, pin: Callable[[str], str] = at_commit) -> list[FileInfo]:
    """The files of a source's config and split. `pin` gives the address of a repository at a commit.

    The addresses name that commit, and the stamps the content: a later commit keeps the stamp of a file it keeps.
    """
    name, split = source.dataset or "", source.split or "train"
    try:
        root = pin(repository_of(source))
    except FileNotFoundError:
        raise UsageError(
            f'The hub has no dataset {name} with a revision "{source.revision or "main"}".\n'
            "Check both; for a private dataset, set HF_TOKEN."
        ) from None
    on_branch = unquote(source.revision or "") == converted.BRANCH
    config, splits = (_converted_splits if on_branch else _own_splits)(root, source, split)
    place = f'{name}, config "{printable(config)}",'
    if splits and split not in splits:
        if meant := split_meant(split, splits):
            return list_dataset(msgspec.structs.replace(source, split=meant), pin)
        raise UsageError(f'{place} has no split "{split}". Set --split.\n{_choices(split, list(splits))}')
    found = _readable(splits.get(split, []), source)
    if not found:
        raise DataError(
            f'{place} has no files of a known format for the split "{split}"; loading scripts are not run.\n'
            "Try --revision refs/convert/parquet, or give the files as hf://datasets/ paths."
        )
    formats: Counter[str | None] = Counter(label_of(file.url).format for file in found)
    form: str | None = source.format if source.format in formats else None
    form = form or max(_PREFERRED, key=formats.__getitem__)
    kept = {"jsonl", "json"} if form in ("jsonl", "json") else {form}
    return [file for file in found if label_of(file.url).format in kept] or found


def _own_splits(root: str, source: Source, split: str) -> tuple[str, dict[str, list[FileInfo]]]:
    """The chosen config's name and its splits, of which only `split` is sure to have its files filled in."""
    name = source.dataset or ""
    configs = _configs(root, name)
    if not configs and (folders := converted.configs_in(_readable(_matching(root, "", ["**"]), source))):
        # Perhaps a commit of the converted branch. It may also be the dataset's own layout, which `datasets` merges.
        if source.config is not None and (source.config != "default" or "default" in folders):
            return _converted_splits(root, source, split)
        if len(folders) > 1 and source.config is None:
            raise UsageError(
                f"{name} has no configs in its card, but its folders look like those of {converted.BRANCH}.\n"
                f"Pass --config default to read them all as one, or name one with --config. {_choices('', folders)}"
            )
    config = _choose_config(configs, source.config, name)
    base = posixpath.normpath(f"/{config.data_dir or ''}").rstrip("/")
    if patterns := config.patterns():
        splits = {key: _matching(root, base, paths) if key == split else [] for key, paths in patterns.items()}
    else:
        splits = splits_by_name(root + base, _readable(_matching(root, base, ["**"]), source))
    return str(config.config_name), splits


def _converted_splits(root: str, source: Source, split: str) -> tuple[str, dict[str, list[FileInfo]]]:
    """The same for the converted branch, where each folder is a config."""
    folders = [_Config(name) for name in sorted(files.names(root)) if name[0] != "." and name not in _NOT_DATA]
    # "default" also stands for the only config, whatever its name.
    wanted = None if source.config == "default" and len(folders) == 1 else source.config
    config = str(_choose_config(folders, wanted, source.dataset or "").config_name)
    found = _readable(files.walk(f"{root}/{config}"), source)
    splits, by_name = converted.splits_in(found), splits_by_name(f"{root}/{config}", found)
    if f"partial-{split}" in splits:
        raise UsageError(
            f'The hub has converted only the first 5 GB of the split "{split}" of {source.dataset}.\n'
            f"Pass --split partial-{split} to read that much, or read the dataset's own files on its main branch."
        )
    if split not in splits and len(converted.splits_in(by_name.get(split, ()))) == 1:
        splits[split] = by_name[split]  # such as "dev" for "validation"
    return config, splits or by_name  # early conversions have the split in the files' names


def _configs(root: str, name: str) -> list[_Config]:
    try:
        card = files.read(f"{root}/README.md").decode("utf-8-sig", errors="replace")
    except FileNotFoundError:
        return []
    header = re.match(r"\s*---[ \t]*\r?\n(.*?)\r?\n---[ \t]*(?:\r?\n|$)", card, re.DOTALL)
    try:
        fields: Any = load_yaml(header[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if header else None
        return msgspec.convert(fields.get("configs") or [], list[_Config]) if isinstance(fields, dict) else []
    except (yaml.YAMLError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(
            f"The configs in the card of {name} cannot be read: {printable(' '.join(str(error).split()))}.\n"
            "Give the files as hf://datasets/ paths."
        ) from None


def _choose_config(configs: list[_Config], wanted: str | None, name: str) -> _Config:
    known = {str(config.config_name): config for config in configs or [_Config("default")]}
    if wanted is None:
        defaults = [config for key, config in known.items() if config.default or key == "default" or len(known) == 1]
        if len(defaults) == 1:
            return defaults[0]
        raise UsageError(f"{name} has several configs and no default. Set --config.\n{_choices('', list(known))}")
    if wanted not in known:
        raise UsageError(f'{name} has no config "{wanted}".\n{_choices(wanted, list(known))}')
    return known[wanted]


def _choices(word: str, known: list[str]) -> str:
    nearest = suggestion(word, known)
    listed = f"Choose from: {', '.join(known[:200])}{', ...' if len(known) > 200 else '.'}"
    return printable(f"{nearest} {listed}" if nearest.endswith("?") else listed)


def _matching(root: str, base: str, patterns: list[str]) -> list[FileInfo]:
    found: dict[FileInfo, None] = {}
    listings: dict[str, list[FileInfo]] = {}
    for pattern in patterns:
        parts = posixpath.normpath(f"{base}/{pattern}").strip("/").split("/")
        # Only the folder that the pattern spells out is listed: a dataset may have 100,000 files in others.
        fixed = next((i for i, part in enumerate(parts) if WILDCARD.search(part)), len(parts) - 1)
        folder = "/".join((root, *parts[:fixed]))
        if folder not in listings:
            listings[folder] = files.walk(folder)
        below = ((file, file.url[len(folder) + 1 :].split("/")) for file in listings[folder])
        fitting = [file for file, names in below if matches(names, parts[fixed:], _is_passed_over)]
        if not fitting and not WILDCARD.search(pattern):
            raise DataError(
                f"{root}: its card lists {printable(pattern)}, which is not there.\nChoose another revision or split."
            )
        found.update(dict.fromkeys(fitting))
    return list(found)


def _is_passed_over(name: str, part: str, is_folder: bool) -> bool:
    """Hidden files, __special folders and the card are matched only by a part that spells them out."""
    special = is_folder and name.startswith("__") and not part.startswith("__")
    return special or is_dot_name(name, part, is_folder) or (name in _NOT_DATA and name != part)


def _readable(found: list[FileInfo], source: Source) -> list[FileInfo]:
    data = [file for file in found if not file.url.lower().endswith((".md", ".rst", ".markdown", ".py"))]
    return data if source.format else [file for file in data if any(label_of(file.url))]


def splits_by_name(folder: str, found: list[FileInfo]) -> dict[str, list[FileInfo]]:
    paths = {file: file.url[len(folder) + 1 :] for file in found}
    splits: dict[str, list[FileInfo]] = {}
    for file, path in paths.items():
        if match := _SHARDED.fullmatch(path):
            splits.setdefault(match[1], []).append(file)
    for rules in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        if not splits:
            for split, words in SPLIT_WORDS.items():
                searches = [re.compile(rule % word).search for word in words for rule in rules]
                if named := [file for search in searches for file, path in paths.items() if search(path)]:
                    splits[split] = list(dict.fromkeys(named))
    return splits or ({"train": found} if found else {})
