"""Records from Python are copied into a file, so that all later steps, and all workers, see an ordinary one.

That file lies in the output, unless the source has a transform: what a transform removes must be stored nowhere.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from msgspec.structs import replace

from prebake import files, identity
from prebake.builder.once import folder_lease
from prebake.builder.output import reserve
from prebake.errors import DataError, UsageError, suggestion
from prebake.files import Chunk, unstored
from prebake.files.local import explained, is_out_of_space
from prebake.readers import memory
from prebake.readers.splits import named_for, split_meant
from prebake.recipe.held_out import held_out_source
from prebake.recipe.schema import Source
from prebake.runtime.rank import is_first_rank
from prebake.store.cache import machine_cache
from prebake.store.folder import RECORDS

_OF_FILES = dict.fromkeys(("format", "encoding", "delimiter"))  # settings that a copy of records has no use for


def with_spilled(source: Source, given: Mapping[str, Any], output: str, holds_out_files: bool) -> list[Source]:
    """The source with a file of the `records` that are `given`, and a second one for any `validation_records`.

    A DatasetDict brings its own validation records, unless the recipe has named others.
    """
    held_out = given.get("validation_records")
    if "records" in given:
        records, source = given["records"], replace(source, **_OF_FILES)
        if memory.has_splits(records):
            records, own = _splits(records, source, holds_out_files or held_out is not None)
            held_out = own if held_out is None else held_out
        source = replace(source, paths=(_spill(records, source, output),), split=None)
    if held_out is None:
        return [source]
    path = _spill(held_out, replace(source, limit=None), output)
    return [source, replace(held_out_source(source, (path,)), **_OF_FILES)]


def _splits(splits: Mapping[str, Any], source: Source, holds_out_files: bool) -> tuple[Any, Any]:
    """The split to train on, and the one to hold out, if there is one."""
    wanted, names = source.split or "train", list(map(str, splits))
    if not (trained := split_meant(wanted, names)):
        raise UsageError(f'Source "{source.name}" has no split "{wanted}". Set split. {suggestion(wanted, names)}')
    others = [] if holds_out_files else [name for name in names if name != trained]
    # test_sft belongs to train_sft, and a split that is named by one word belongs to any.
    suffix = named_for("train", [trained]).get(trained)
    others.sort(key=lambda name: "eval" not in name)  # it is more often meant for validation than test is
    candidates = named_for("validation", others) | named_for("test", others)
    held_out = next((name for rest in (suffix, "") for name in candidates if candidates[name] == rest), None)
    if (unused := [str(name) for name in splits if name not in (trained, held_out)]) and is_first_rank():
        logging.getLogger("prebake").warning(
            f'Source "{source.name}" trains on the split "{trained}", and does not use {", ".join(unused)}. '
            "To train on another split too, make it a source of its own."
        )
    return splits[trained], splits[held_out] if held_out else None


def _spill(records: Any, source: Source, output: str) -> str:
    is_table = memory.is_table(records)
    if is_table and not source.transform:
        content = partial(memory.arrow_file, records, source.limit)
        name, size = _name(content(), "arrow", source)
        return _store(content, name, size, output)
    # Other records may be readable only once, and their file's name is not known before their end.
    chunks = (
        memory.arrow_file(records, source.limit) if is_table else memory.json_lines(records, source.limit, source.name)
    )
    with explained("write", cache := machine_cache()):
        os.makedirs(cache, exist_ok=True)
    try:
        with ExitStack() as stack:
            spool = stack.enter_context(unstored.new_file(cache))
            spool.writelines(chunks)

            def again() -> Iterable[bytes]:
                spool.seek(0)
                return iter(partial(spool.read, 2**20), b"")

            name, size = _name(again(), "arrow" if is_table else "jsonl", source)
            if not source.transform:
                return _store(again, name, size, output)
            unstored.keep(path := files.join(output, RECORDS, unstored.UNSTORED, name), spool)
            stack.pop_all()
            return path
    except OSError as error:
        if not is_out_of_space(error):  # any other is the user's generator's own
            raise
        with explained("write", cache):
            raise


def _name(content: Iterable[Chunk], ending: str, source: Source) -> tuple[str, int]:
    """A file's name, which stands for its content, and its size."""
    key, size = identity.content_key(content)
    if not size:
        raise DataError(
            f'Source "{source.name}" has no records.\n'
            "Check its filters. A generator gives its records only once, so make a new one for each call."
        )
    return f"{key}.{ending}", size


def _store(content: Callable[[], Iterable[Chunk]], name: str, size: int, output: str) -> str:
    """Write a file into the output, unless an earlier run or another rank has."""
    path = files.join(output, RECORDS, name)

    def missing() -> bool:
        return not files.exists(path) or files.stat(path).size != size

    if missing():
        reserve(output)
    if files.is_remote(output) and missing():
        files.write(path, content())
    # One process writes it: a second copy would be a changed file to whoever has begun to read the first.
    lease = folder_lease(output, "records")
    while missing():
        try:
            if not lease.take():
                time.sleep(0.1)
            elif missing():
                files.write(path, content())
        finally:
            lease.release()
    return path
