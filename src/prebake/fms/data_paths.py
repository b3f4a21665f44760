"""Where a dataset's records lie. As in `datasets`, a folder or a hub dataset may hold several splits."""

import logging
import os
import re
from typing import Any

from prebake import files
from prebake.builder.hub_listings import list_once
from prebake.errors import DataError, UsageError, suggestion
from prebake.fms.config import DataSet
from prebake.readers import list_files
from prebake.readers.names import label_of
from prebake.recipe.schema import Source

Keys = dict[str, Any]  # of a source

warn = logging.getLogger("prebake").warning


def find_records(dataset: DataSet, place: str, output: str | None) -> tuple[Keys | None, Keys | None]:
    """The records to train on, and those of a split named "test", which fms-hf-tuning validates on.

    `output` is the folder to be built in, which keeps the hub's answer.
    """
    wanted = dataset.dataset_split_name
    if wanted and not re.fullmatch(r"[\w.]+", wanted):
        raise UsageError(
            f'{place}: dataset_split_name must be the name of one split, not "{wanted}".\n'
            "For its first records, pass --limit; for a share, set split."
        )
    reading: Keys = {"document_per": "line", "format": dataset.builder}
    if hub := [path for path in dataset.data_paths if _is_hub_name(path)]:
        if len(dataset.data_paths) > 1:
            raise UsageError(
                f'{place}: "{hub[0]}" is no path here, and a hub dataset cannot stand beside other data_paths.\n'
                "Check the path, or give it an entry of its own under datasets."
            )
        keys = {**reading, "dataset": hub[0], "split": wanted}
        name = f"{dataset.name or hub[0]}-test"
        return keys, None if wanted else _if_it_exists({**keys, "split": "test"}, name, output)

    train: list[str] = []
    test: list[str] = []
    for path in map(files.absolute, dataset.data_paths):
        splits = _splits(path, dataset)
        if not splits:
            train.append(path)
            continue
        if wanted and wanted not in splits:
            raise UsageError(f'{place}: {files.display(path)} has no split "{wanted}". {suggestion(wanted, splits)}')
        train += splits.pop(wanted or "train", ())
        if not wanted:
            test += splits.pop("test", ())
            if others := [url for urls in splits.values() for url in urls]:
                warn(
                    f"{place}: as in fms-hf-tuning, only the train and test splits of a folder are read. Files left "
                    f"out: {len(others):,}, such as {files.display(others[0])}. List them to have them read."
                )
    if not train and not test:
        raise UsageError(f"{place} has no train split. Name one with dataset_split_name.")
    return {**reading, "paths": train, "split": wanted} if train else None, {**reading, "paths": test} if test else None


def _is_hub_name(path: str) -> bool:
    named = re.fullmatch(r"\w[\w.-]*/[\w.-]+", path) and not any(label_of(path))
    return bool(named) and not os.path.exists(path.partition("/")[0])


def _if_it_exists(keys: Keys, name: str, output: str | None) -> Keys | None:
    source = Source(name=name, **keys)
    try:
        listed = list_once(output, source, optional=True) if output else list_files(source)
    except (UsageError, DataError):  # if the dataset itself is at fault, listing its train split says so
        return None
    return keys if listed else None


def _splits(path: str, dataset: DataSet) -> dict[str, list[str]]:
    """The files of each split of a local folder, going by their names. Empty if the folder is read whole."""
    if not os.path.isdir(path) or os.path.exists(os.path.join(path, "dataset_dict.json")):
        return {}
    found = list_files(Source(name="", paths=(path,), format=dataset.builder))
    if not any(re.search(r"train|val|dev|test|-of-", file.url[len(path) :]) for file in found):
        return {}
    from prebake.readers.hub import splits_by_name

    splits = {name: sorted(file.url for file in named) for name, named in splits_by_name(path, found).items()}
    if unnamed := sorted({file.url for file in found}.difference(*splits.values())):
        splits["(no split)"] = unnamed
    return splits if len(splits) > 1 or "test" in splits else {}
