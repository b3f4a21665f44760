"""Check a dataset against its checksums, and its ids against the reference tokenizer."""

import logging
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import msgspec
import numpy as np

from prebake import files, identity
from prebake.builder.inputs import find_inputs
from prebake.builder.plan import BuildSettings, make_plan
from prebake.builder.queue import TaskQueue
from prebake.builder.receipts import BuiltUnit
from prebake.builder.unit import UnitBuilder
from prebake.errors import DataError, StorageError
from prebake.readers import Task, Unit
from prebake.recipe.schema import Recipe
from prebake.store.folder import Folder
from prebake.store.images import images_of, read_image
from prebake.store.manifest import Manifest
from prebake.store.shard import Shard, ShardReader
from prebake.store.tensors import Stored
from prebake.store.tokenizer import faulty_tokenizer_files, read_tokenizer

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


def verify_ids(url: str, manifest: Manifest, workers: int | None) -> None:
    """Tokenize the inputs again with `tokenizers` alone, and compare every id and mask."""
    recorded = dict(manifest.recipe)
    keys = recorded.pop("keys")
    with tempfile.TemporaryDirectory() as tokenizer:
        for name in manifest.tokenizer.files:
            files.write(files.join(tokenizer, name), [read_tokenizer(url, manifest.tokenizer, name)])
        recipe = msgspec.convert(
            {**recorded, "tokenizer": tokenizer, "engine": "reference", "decontaminate": ()}, Recipe
        )
        plan = make_plan(find_inputs(recipe))
    with TaskQueue(_Checker(plan.settings, url, keys), "local", workers) as queue:
        results = queue.build(plan.tasks, afresh=True)
    found = [unit.shard.path for units in results for unit in units if unit.shard.size]
    if found != [shard.path for source in manifest.sources if not source.lenders for shard in source.shards]:
        raise DataError(f"The inputs of {files.display(url)} are not those that it was prepared from.\n{_CHANGED}")


class _Checker(UnitBuilder):
    """A builder that compares instead of writing. `keys` are the source keys that the dataset was built with."""

    def __init__(self, settings: BuildSettings, output: str, keys: list[str]) -> None:
        super().__init__(settings, output)
        self._keys = keys

    def record_task(self, task: Task, units: Iterable[BuiltUnit]) -> list[BuiltUnit]:
        """A check leaves no receipt."""
        return list(units)

    def build_unit(self, source: int, unit: Unit) -> BuiltUnit:
        place = files.display(unit.places[0].url)
        encoded = self.encode(source, unit)
        expected = encoded.documents
        if not len(expected):  # the manifest lists no shard without documents
            return BuiltUnit(Shard("", 0, ""), unit.size, unit.progress, 0)
        key = identity.shard_key(self._keys[source], unit.digest)
        paths = reversed(self.shard_paths(key, self.serialize(encoded, encoded.reject_codes)))
        if not (path := next((path for path in paths if files.exists(self.folder.join(path))), None)):
            raise DataError(f"{place} has changed since the dataset was prepared.\n{_CHANGED}")
        reader = ShardReader(self.folder.open_path(path))
        if not (stored := reader.documents()).same_tokens(expected):
            shared = min(len(stored.tokens), len(expected.tokens))
            differs = stored.tokens[:shared] != expected.tokens[:shared]
            differs |= stored.trained[:shared] != expected.trained[:shared]
            document = (
                int(np.searchsorted(expected.offsets, differs.argmax() if differs.any() else shared, "right")) - 1
            )
            raise DataError(
                f"{files.display(reader.file.url)}, document {document} (from {place}): the stored ids or mask differ "
                "from the reference's.\n"
                "If the transform is as it was, prepare again with --engine reference, and report it."
            )
        return BuiltUnit(reader.entry(path), unit.size, unit.progress, 0)
