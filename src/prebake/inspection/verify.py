"""Check a dataset against its checksums, and its ids against the reference tokenizer."""

import json
import logging
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, repeat
from typing import Any

import msgspec
import numpy as np

from prebake import files, identity
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import BuildSettings, make_plan
from prebake.builder.publish import NOT_STORED
from prebake.builder.queue import TaskQueue
from prebake.builder.unit import UnitBuilder
from prebake.documents import DocumentBatch
from prebake.errors import DataError, StorageError, UsageError
from prebake.readers import Task, Unit
from prebake.recipe.schema import Recipe
from prebake.store.folder import Folder
from prebake.store.images import images_of, read_image
from prebake.store.manifest import Manifest, faulty_tokenizer_files, read_tokenizer
from prebake.store.outline import BuiltUnit
from prebake.store.shard import Shard, ShardReader, shard_digest, shard_path
from prebake.store.tensors import Stored

_CHANGED = "Run prebake prepare again, then verify."
_MOST_IN_ERROR = 20  # an error's length is limited, so further files are named in warnings


def verify_files(url: str, manifest: Manifest) -> None:
    """Read every byte, and name every file that is damaged or missing."""
    folder = Folder(url)

    def fault(stored: Stored, is_image: bool = False) -> str | None:
        try:
            read_image(folder, stored) if is_image else folder.open(stored).verify()
        except StorageError as error:
            return str(error).partition("\n")[0]
        return None

    with ThreadPoolExecutor(8) as threads:
        faults = list(filter(None, threads.map(fault, manifest.stored())))
        sound = (shard for shard in manifest.shards() if shard.images and not (faults and fault(shard)))
        faults += filter(None, threads.map(fault, dict.fromkeys(images_of(folder, sound)), repeat(True)))
    for name in faulty_tokenizer_files(url, manifest.tokenizer):
        faults.append(f"{files.display(folder.join(manifest.tokenizer.folder, name))} is damaged or missing.")
    if faults:
        for warning in faults[_MOST_IN_ERROR:]:
            logging.getLogger("prebake").warning(warning)
        which = f"all {len(faults):,}" if len(faults) > _MOST_IN_ERROR else "these"
        way_out = f"Restore {which} from a copy, or delete them and run prebake prepare again."
        raise StorageError("\n".join([*faults[:_MOST_IN_ERROR], way_out]))


def verify_ids(url: str, manifest: Manifest, workers: int | None, arguments: Sequence[Any] = ()) -> None:
    """Tokenize the inputs again with `tokenizers` alone, and compare every id and mask.

    `arguments` holds the `transform_args` of each source that has any, or one set for all of them.
    """
    recorded = {**manifest.recipe, "sources": _with_arguments(manifest.recipe["sources"], arguments)}
    keys = recorded.pop("keys")
    with tempfile.TemporaryDirectory() as tokenizer:
        for name in manifest.tokenizer.files:
            files.write(files.join(tokenizer, name), [read_tokenizer(url, manifest.tokenizer, name)])
        recipe = msgspec.convert(
            {**recorded, "tokenizer": tokenizer, "engine": "reference", "decontaminate": ()}, Recipe
        )
        plan = make_plan(find_inputs(recipe))
    checker = _Checker(plan.settings, url, keys)
    with TaskQueue(checker, "local", workers) as queue:
        results = queue.build(plan.tasks, afresh=True)
    found = [
        (task, number, unit)
        for task, units in zip(plan.tasks, results, strict=True)
        for number, unit in enumerate(units)
        if unit.shard.digest
    ]
    stored = [shard for source in manifest.sources if not source.lenders for shard in source.shards]
    if len(found) != len(stored):
        raise DataError(f"The inputs of {files.display(url)} are not those that it was prepared from.\n{_CHANGED}")
    for (task, number, unit), shard in zip(found, stored, strict=True):
        place, key = files.display(unit.places[0].url), unit.shard.path
        # Most shards of formats 1 and 2 are named by their unit alone.
        if shard.path not in (shard_path(identity.shard_key(key, shard.checksum)), shard_path(key)):
            raise DataError(f"{place} has changed since the dataset was prepared.\n{_CHANGED}")
        documents = ShardReader(checker.folder.open(shard)).documents()
        if shard_digest(documents, shard.train.documents) != unit.shard.digest:
            expected = checker.encode(task.source, next(islice(checker.read_units(task), number, None))).documents
            raise DataError(
                f"{files.display(checker.folder.address(shard.path))}, document "
                f"{_first_difference(documents, expected)} (from {place}): the stored ids or mask differ from the "
                "reference's.\nIf the transform is as it was, prepare again with --engine reference, and report it."
            )


def _with_arguments(sources: list[dict[str, Any]], given: Sequence[Any]) -> list[dict[str, Any]]:
    """The recorded sources, with the values that a manifest leaves out."""
    if copied := next((s for s in sources if any(map(files.is_unstored, s.get("paths", ())))), None):
        raise UsageError(
            f'Source "{copied["name"]}" had records from Python and a transform, so its input is not kept.\n'
            "To check the ids, prepare the same records into another folder with engine: reference, and compare."
        )
    lacking = {
        source["name"]: source["transform_args"]
        for source in sources
        if NOT_STORED.encode() in identity.canonical(source.get("transform_args"))
    }
    supplied = dict(zip(lacking, cycle(given), strict=False)) if len(given) in (1, len(lacking)) else {}
    for name, stored in lacking.items():
        if not (isinstance(supplied.get(name), dict) and supplied[name].keys() >= stored.keys()):
            wanted = " ".join(shlex.quote(json.dumps(dict.fromkeys(each, "..."))) for each in lacking.values())
            raise UsageError(
                "A dataset does not store the values of transform_args, and tokenizing again needs those of "
                f"{', '.join(map(repr, lacking))}.\nGive them as --transform-args {wanted}."
            )
        supplied[name] = {key: supplied[name][key] for key in stored}
    return [{**s, "transform_args": supplied[s["name"]]} if s["name"] in supplied else s for s in sources]


def _first_difference(stored: DocumentBatch, expected: DocumentBatch) -> int:
    shared = min(len(stored.tokens), len(expected.tokens))
    differs = stored.tokens[:shared] != expected.tokens[:shared]
    differs |= stored.trained[:shared] != expected.trained[:shared]
    return int(np.searchsorted(expected.offsets, differs.argmax() if differs.any() else shared, "right")) - 1


class _Checker(UnitBuilder):
    """A builder that writes nothing. `keys` are the source keys that the dataset was built with."""

    def __init__(self, settings: BuildSettings, output: str, keys: list[str]) -> None:
        super().__init__(settings, output)
        self._keys = keys

    def record_task(self, task: Task, units: Iterable[BuiltUnit]) -> list[BuiltUnit]:
        """A check leaves no receipt."""
        return list(units)

    def build_unit(self, source: int, unit: Unit) -> BuiltUnit:
        """Its shard has the unit's key for a path. It has no digest if it is empty, as no manifest lists it then."""
        documents, train_documents, *_ = self.encode(source, unit)
        digest = shard_digest(documents, train_documents) if len(documents) else ""
        shard = Shard(identity.unit_key(self._keys[source], unit.digest), 0, "", digest=digest)
        return BuiltUnit(shard, unit.size, unit.progress, 0, places=unit.places[:1])
