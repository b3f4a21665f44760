"""Turn a source's paths, folders, globs and URLs into its files."""

import functools
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import groupby

import msgspec

from prebake import files
from prebake.errors import DataError, UsageError, suggestion
from prebake.files import FileInfo
from prebake.files.addresses import WILDCARD
from prebake.readers.names import with_other_halves
from prebake.readers.non_data import is_hidden, is_housekeeping, is_prebake_folder, select_data, some_names
from prebake.readers.stored import refusal
from prebake.recipe.schema import Source

_FEW = 16  # remote files of one folder that are looked up one by one; more are found in its listing


class _SavedFile(msgspec.Struct):
    filename: str


class _SavedDataset(msgspec.Struct):
    data_files: list[_SavedFile] = msgspec.field(name="_data_files")


class _SavedSplits(msgspec.Struct):
    splits: list[str]


def list_on_hub(source: Source, pin: Callable[[str], str] | None = None) -> list[FileInfo]:
    """The files of a source that lies wholly on the hub. `pin` gives the address of a repository at a commit.

    Every address names that commit, so no process that reads the files has to ask whether they have changed.
    """
    from prebake.files.remote import at_commit
    from prebake.files.remote.hub import split_address
    from prebake.readers.hub import list_dataset

    pin = pin or functools.cache(at_commit)
    if source.dataset:
        return list_dataset(source, pin)
    listed = []
    for path in source.paths:
        repository, rest = split_address(path)
        try:
            pinned = pin(repository) + rest
        except FileNotFoundError:
            way_out = "Check both; for a private repository, set HF_TOKEN"
            raise refusal(path, "the hub has no such repository or revision", way_out) from None
        listed += _expand(pinned, source)
    return listed


def list_files(source: Source, on_hub: Callable[[Source], list[FileInfo]] = list_on_hub) -> list[FileInfo]:
    """The source's files: its paths in the order given, and the files of each sorted. Each file comes once.

    `on_hub` lists what lies on the Hugging Face hub, which a caller may know without asking.
    """
    found = list(on_hub(source)) if source.dataset else []
    for is_on_hub, paths in groupby(source.paths, lambda path: path.startswith("hf://")):
        if is_on_hub:
            found += on_hub(msgspec.structs.replace(source, paths=tuple(paths)))
        else:
            found += (file for path in paths for file in _expand(path, source))
    listed = _distinct(with_other_halves(found, source.format))
    for file in listed:
        if not file.url.isascii() and re.search("[\ud800-\udfff]", file.url):
            raise refusal(file.url, "the file's name is not valid UTF-8", "Rename it")
        if not file.size and not files.is_remote(file.url) and not os.path.isfile(file.url):
            if not os.path.exists(file.url):
                raise refusal(file.url, "this link leads nowhere", "Restore its target, or remove it")
            raise refusal(file.url, "this is a pipe or a device, which cannot be read twice", "Save it to a file first")
    return listed


def _distinct(found: Iterable[FileInfo]) -> list[FileInfo]:
    """Each file once, also if links give it several paths. Only paths with equal stamps need to be resolved."""
    kept: dict[str, FileInfo] = {}
    first_with: dict[str, str] = {}
    for file in found:
        key = file.url
        if not files.is_remote(key) and (first := first_with.setdefault(file.stamp, key)) != key:
            real = os.path.realpath(key)
            key = first if real == os.path.realpath(first) else real
        kept.setdefault(key, file)
    return list(kept.values())


def _expand(path: str, source: Source) -> list[FileInfo]:
    try:
        return [files.stat(path)]
    except IsADirectoryError:
        return _folder(path, source)
    except FileNotFoundError:
        if os.path.islink(path):
            return [FileInfo(path, 0, "dangling")]
    if WILDCARD.search(files.without_query(path)):
        return _matches(path, source)
    if files.without_query(path) == path and files.exists(f"{path}.idx"):  # as Megatron's --data-path names a pair
        return [files.stat(f"{path}.idx")]
    raise refusal(path, "no such file or folder", "Check the path")


def _folder(folder: str, source: Source) -> list[FileInfo]:
    everything = files.walk(folder)
    root = folder.rstrip("/") + "/"
    contents: dict[str, set[str]] = {}
    for file in everything:
        parent, _, name = file.url.rpartition("/")
        while len(parent) >= len(root) - 1 and name not in (names := contents.setdefault(parent, set())):
            names.add(name)
            parent, _, name = parent.rpartition("/")
    if is_prebake_folder(contents.get(root[:-1], set())):
        raise refusal(folder, "this is a prepared dataset, not input", "Name the files that it was prepared from")
    found = _tidied(everything, root, lambda parent: contents.get(parent, set()), source)
    if selected := select_data(found, source, folder):
        return selected
    if found and not source.format:
        cause = f"no file here has a known extension ({some_names(found)})"
        raise refusal(folder, cause, "Name their format, as in --format text")
    raise refusal(folder, "the folder holds no data files", "Check the path")


def _matches(pattern: str, source: Source) -> list[FileInfo]:
    # The folders that exist as written are no part of the pattern, whatever their names hold.
    root = pattern.rpartition("/")[0]
    while WILDCARD.search(root) and not files.exists(root):
        root = root.rpartition("/")[0]
    matches = files.glob(glob.escape(root) + pattern[len(root) :])
    parents = Counter(match.rpartition("/")[0] for match in matches if files.is_remote(match))
    known = {file.url: file for parent, count in parents.items() if count > _FEW for file in files.walk(parent)}
    found: dict[str, FileInfo] = {}
    in_folders = False
    for match in matches:
        try:
            found[match] = known.get(match) or found.get(match) or files.stat(match)
        except IsADirectoryError:
            inside = files.walk(match)
            in_folders = True
            found.update((file.url, file) for file in inside)
        except FileNotFoundError:
            found[match] = FileInfo(match, 0, "dangling")
    names_in = functools.cache(lambda folder: set(files.names(folder)))
    selected = _tidied(sorted(found.values()), root + "/", names_in, source)
    if in_folders or pattern.endswith("*"):  # the pattern names no extension
        selected = select_data(selected, source, pattern) or selected
    if not selected:
        raise refusal(pattern, "no data file matches", "Check the pattern; ** crosses folders")
    return selected


def _tidied(found: list[FileInfo], root: str, names_in: Callable[[str], set[str]], source: Source) -> list[FileInfo]:
    """The files that may be data: no hidden or housekeeping ones, and of a `save_to_disk` folder only its split."""

    @functools.cache
    def admitted(folder: str) -> tuple[str, ...] | None:
        """The only paths to keep below this folder, or None for all."""
        if len(folder) < len(root) - 1:
            return None
        if (above := admitted(folder.rpartition("/")[0]) if folder else None) is not None:
            return above
        names = names_in(folder)
        return () if len(folder) >= len(root) and is_prebake_folder(names) else _saved(folder, names, source)

    kept = []
    for file in found:
        if not is_hidden(file.url.removeprefix(root)) and not is_housekeeping(file.url):
            only = admitted(file.url.rpartition("/")[0])
            if only is None or file.url in only:
                kept.append(file)
    return kept


def _saved(folder: str, names: set[str], source: Source) -> tuple[str, ...] | None:
    """The files of a folder written by `save_to_disk`; None if it is not one."""
    try:
        if "dataset_dict.json" in names:
            splits = msgspec.json.decode(files.read(f"{folder}/dataset_dict.json"), type=_SavedSplits).splits
            split = source.split or "train"
            if split not in splits:
                place = files.display(folder)
                way_out = "Set --split, or name the folder of a split"
                raise UsageError(f'{place} has no split "{split}". {way_out}. {suggestion(split, splits)}')
            folder = f"{folder}/{split}"
            names = set(files.names(folder))
        elif not {"state.json", "dataset_info.json"} <= names:
            return None
        saved = msgspec.json.decode(files.read(f"{folder}/state.json"), type=_SavedDataset).data_files
    except (msgspec.DecodeError, UnicodeDecodeError, FileNotFoundError) as error:
        raise _damaged(folder, str(error)) from None
    for file in saved:
        if file.filename not in names:
            raise _damaged(folder, f"{file.filename} is missing")
    return tuple(f"{folder}/{file.filename}" for file in saved)


def _damaged(folder: str, detail: str) -> DataError:
    return refusal(folder, f"this saved dataset is incomplete or damaged ({detail})", "Copy or save it again")
