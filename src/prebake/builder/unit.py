"""The one step of building: a unit of input becomes one immutable shard, with its companion."""

import copy
import functools
import os
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from msgspec.structs import replace

from prebake import files, identity, readers
from prebake.builder.encode import EncodedUnit, encode_unit, made_records
from prebake.builder.keeping import KeptColumns
from prebake.builder.plan import BuildSettings, columns_to_read
from prebake.builder.receipts import Receipts
from prebake.builder.rejects import Rejected
from prebake.builder.watching import watch_for_transform, watched_companion, write_watch_list
from prebake.dedupe.disk_sort import computed
from prebake.dedupe.held_out import held_out_hashes, lent_hashes, without_copies
from prebake.documents import HASH, RECORD
from prebake.errors import BadRecord, StorageError
from prebake.order.arrays import Ints
from prebake.readers import Task, Unit
from prebake.readers.unit import Parsed
from prebake.records.columns import Record
from prebake.records.images.reading import UnitImages
from prebake.records.transform.opened import OpenedFiles
from prebake.records.transform.running import Skip
from prebake.store.columns import with_columns
from prebake.store.companion import CompanionReader, Reject, UnitFacts, write_companion
from prebake.store.folder import SIGNATURES, Folder
from prebake.store.images import is_whole
from prebake.store.outline import BuiltUnit
from prebake.store.shard import Shard, companion_path, serialize_shard
from prebake.store.tensors import Serialized, serialize

if TYPE_CHECKING:
    from prebake.records.encoder import Encoder
    from prebake.tokenizer.engine import Engine

T = TypeVar("T")

_turn = threading.Lock()  # threads that encoded at once would only take the GIL from each other, and hold more memory


class UnitBuilder:
    """Builds units. Each worker gets a copy, which loads the tokenizer when first needed. Threads may share it."""

    def __init__(self, settings: BuildSettings, output: str) -> None:
        self.settings = settings
        self.folder = Folder(output)
        self.receipts = Receipts(self.folder, settings)
        self._encoders: dict[tuple[int, int], Encoder] = {}  # by thread, unless they take turns, and source
        self._opened: dict[int, OpenedFiles] = {}  # by thread

    @functools.cached_property
    def may_overlap(self) -> bool:
        """Whether a second thread may build while the first waits for the disk. A user's code stays on one thread."""
        return not any(source.transform or source.images for source in self.settings.recipe.sources)

    def read_units(self, task: Task) -> Iterator[Unit]:
        recipe = self.settings.recipe
        source = recipe.sources[task.source]
        return islice(readers.read_units(task, source, columns_to_read(source), recipe.unit_size), task.units)

    def build_task(self, task: Task) -> list[BuiltUnit]:
        return self.record_task(task, (self.build_unit(task.source, unit) for unit in self.read_units(task)))

    def record_task(self, task: Task, units: Iterable[BuiltUnit]) -> list[BuiltUnit]:
        """Write a task's receipt once all its units have come. Until then, tell followers of those that have."""
        built: list[BuiltUnit] = []
        long = self.receipts.is_long(task)
        for unit in units:
            if long:
                self.receipts.write(task, [unit], len(built))
            built.append(unit)
        self.receipts.write(task, built)
        return built

    def build_unit(self, source: int, unit: Unit) -> BuiltUnit:
        built = self._stored_unit(source, unit)
        shard = self.screen(built.shard)
        if shard.train.documents:
            shard = without_copies(copy.copy(self.folder), shard, self.held_out)
        return replace(built, shard=shard)

    def screen(self, shard: Shard) -> Shard:
        """The shard with the documents that hold a test item dropped."""
        screen = self.settings.screen
        # A folder of its own, since a stream's cache may have lost and regained this shard since it was last open.
        return screen.screened(copy.copy(self.folder), self.settings.tokenizer, shard) if screen else shard

    def on_folder(self, function: Callable[..., T], *arguments: Any) -> T:
        """Lets a worker run any step that needs only the output folder."""
        return function(self.folder, *arguments)

    def _stored_unit(self, source: int, unit: Unit) -> BuiltUnit:
        try:
            built = self.reuse(source, unit)
        except (FileNotFoundError, StorageError) as error:
            outdated = isinstance(error, StorageError)  # a companion that is there must be replaced
        else:
            return self._with_kept(source, unit, built)
        images = self._images(source)
        encoded = (self._encode_watching if self.settings.transforms[source] else self.encode)(source, unit, images)
        self.check_rejects(unit, encoded.rejects)
        if images:
            images.store(self.folder, encoded.documents.images)
        documents, train_documents, tally, rejects, _ = encoded
        unit_key = identity.unit_key(self.settings.source_keys[source], unit.digest)
        shard, serialized = serialize_shard(documents, train_documents, self.settings.tokenizer.vocab_size, unit_key)
        written = self.folder.write_once(shard, serialized)
        facts = UnitFacts(shard, dict(tally.skips), dict(tally.notes), tally.records)
        key = self._companion_key(source, unit)
        if images:  # the same records give other results with other image files
            key = identity.key_of(key, shard.checksum, rejects)
        shard = write_companion(self.folder.url, key, facts, documents.columns, rejects, outdated or bool(images))
        if images:
            write_watch_list(self.folder, self._watch_key(source, unit), key, images.stamps)
        elif self.settings.transforms[source]:  # if another builder's run of it gave other results, the first count
            companion = CompanionReader(self.folder.open_path(companion_path(key)))
            shard, facts = companion.shard(key), companion.facts
        built = replace(
            _described(shard, unit, facts), engine=tally.engine, disagreed=tally.disagreed, reused=not written
        )
        return self._with_kept(source, unit, built, encoded if shard.checksum == serialized.checksum else None)

    def _with_kept(self, source: int, unit: Unit, built: BuiltUnit, encoded: EncodedUnit | None = None) -> BuiltUnit:
        """The unit with its kept columns. Unless it was `encoded` just now, its records are read again for them."""
        names, shard = self.settings.recipe.sources[source].keep, built.shard
        if not (names and shard.companion and built.has_documents):
            return built
        if encoded:
            parsed, indices = encoded.parsed, encoded.documents.columns[RECORD]
            made = made_records(encoded.documents, encoded.tally)
        else:
            parsed, companion = unit.parse(), CompanionReader(self.folder.open_path(shard.companion.stored.path))
            indices, results = companion.records(parsed.sections, parsed.numbers)
            made = self._made_again(source, parsed, indices, results) if self.settings.transforms[source] else None
        kept = KeptColumns(unit, parsed, indices, made)
        found = {name: kept.column(name, name in self.settings.text_columns[source]) for name in names}
        shard = with_columns(self.folder, shard, {name: column for name, (column, _) in found.items()})
        return replace(built, shard=shard, kept={name: first for name, (_, first) in found.items() if first})

    def _made_again(self, source: int, parsed: Parsed, indices: Ints, results: Ints) -> list[Record]:
        """What `made_records` gave when the unit was built."""

        @functools.lru_cache(1)
        def made(index: int) -> dict[int, Record]:
            with suppress(Skip, BadRecord):  # the transform does not always give the same
                return dict(enumerate(self._encoder(source).transformed(parsed.records[index])))
            return {}

        return [made(index).get(result, {}) for index, result in zip(indices.tolist(), results.tolist(), strict=True)]

    @functools.cached_property
    def held_out(self) -> Ints:
        """The sorted hashes of the held-out documents that are read first."""
        tasks, lent = list(self.settings.held_out.tasks), self.settings.held_out.shards
        random.Random().shuffle(tasks)  # so that workers take different ones, and find the others done
        return np.unique(np.concatenate([lent_hashes(self.folder, lent), *map(self._held_out_by, tasks)]))

    def _held_out_by(self, task: Task) -> Ints:
        def of_unit(unit: Unit) -> Ints:
            with suppress(FileNotFoundError, StorageError, Rejected):
                return held_out_hashes(copy.copy(self.folder), [self.reuse(task.source, unit).shard])
            documents, train_documents, *_ = self.encode(task.source, unit)
            return documents.columns[HASH][train_documents:]

        def hashes() -> Serialized:
            return serialize({HASH: np.concatenate([np.zeros(0, np.int64), *map(of_unit, self.read_units(task))])}, {})

        return computed(self.folder, f"{SIGNATURES}/held-out-{self.settings.task_key(task)}", hashes).read(HASH)

    def reuse(self, source: int, unit: Unit) -> BuiltUnit:
        """The unit as it is stored. Raises FileNotFoundError if it has no companion, and StorageError for damage."""
        if has_images := self.settings.recipe.sources[source].images:
            key = watched_companion(self.folder, self._watch_key(source, unit))
        else:
            key = self._companion_key(source, unit)
        file = self.folder.open_path(companion_path(key))
        file.verify()
        companion = CompanionReader(file)
        shard = companion.facts.shard
        if not self.folder.is_sound(shard) or (has_images and not is_whole(self.folder, shard)):
            raise file.damaged("its shard is missing or damaged")
        self.check_rejects(unit, companion.rejects())
        return _described(companion.shard(key), unit, companion.facts)

    def encode(self, source: int, unit: Unit, images: UnitImages | None = None) -> EncodedUnit:
        settings = self.settings.recipe.sources[source]
        with _turn if self.may_overlap else nullcontext():
            return encode_unit(self._encoder(source), unit, settings, images or self._images(source))

    def _encoder(self, source: int) -> "Encoder":
        if (key := (0 if self.may_overlap else threading.get_ident(), source)) not in self._encoders:
            from prebake.records.encoder import Encoder

            settings = self.settings
            self._encoders[key] = Encoder(self._engine(), settings.recipe.sources[source], settings.transforms[source])
        return self._encoders[key]

    def _encode_watching(self, source: int, unit: Unit, images: UnitImages | None) -> EncodedUnit:
        """Encode a unit, and watch what its transform reads before any result is stored."""
        opened = self._opened.setdefault(threading.get_ident(), OpenedFiles())
        with opened.recording():
            encoded = self.encode(source, unit, images)
        pictures = {os.path.abspath(file.url) for file in images.stamps} if images else ()
        read = [file for file in opened.new.values() if file.url not in pictures]
        watch_for_transform(self.folder, self.settings.changes, read)
        opened.new.clear()
        return encoded

    def check_rejects(self, unit: Unit, rejects: list[Reject]) -> None:
        """Stop at the first of a unit's bad records, unless the recipe skips them."""
        if rejects and self.settings.recipe.on_error == "stop":
            raise Rejected(unit.places[rejects[0].section], rejects[0])

    def _companion_key(self, source: int, unit: Unit) -> str:
        ids = [section.beside for section in unit.sections]
        return identity.companion_key(self.settings.reuse_keys[source], unit.digest, ids)

    def _watch_key(self, source: int, unit: Unit) -> str:
        folders = self.settings.recipe.sources[source].image_folder or [p.url.rpartition("/")[0] for p in unit.places]
        return identity.key_of(self._companion_key(source, unit), identity.unsigned(folders))

    def _images(self, source: int) -> UnitImages | None:
        settings = self.settings.recipe.sources[source]
        return UnitImages(settings) if settings.images else None

    def _engine(self) -> "Engine":
        from prebake.tokenizer.engine import SMALL_INPUT, shared_engine

        size, reference_only = self.settings.input_size, self.settings.recipe.engine == "reference"
        return shared_engine(self.settings.tokenizer, reference_only, size is not None and size <= SMALL_INPUT)


def _described(shard: Shard, unit: Unit, facts: UnitFacts) -> BuiltUnit:
    places = tuple(replace(place, url=files.redact(place.url)) for place in unit.places)
    lines = len(unit.line_starts)
    return BuiltUnit(shard, unit.size, unit.progress, lines, facts.skips, facts.notes, places, facts.records)
