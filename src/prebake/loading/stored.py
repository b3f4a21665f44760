"""An open dataset as prebake's own packages see it. Users get a `Dataset`, which wraps one."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from prebake import files
from prebake.errors import UsageError, suggestion
from prebake.loading.choosing import Chosen, choose
from prebake.loading.exclusions import Exclusions, changed_line_error
from prebake.loading.selection import Selection, Sieve, all_units, can_be_scanned, moved_line
from prebake.loading.sources import Data, Source, StoredSource, Unit
from prebake.order.arrays import Ints
from prebake.recipe.schema import SPLITS, Split
from prebake.recipe.values import with_row_settings
from prebake.store.drops import kept_documents
from prebake.store.folder import MANIFEST, Folder
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, opened_in, read_tokenizer, version_of
from prebake.store.versions import earlier_versions, read_version


@dataclass(frozen=True)
class StoredDataset:
    """A manifest with the folder that it describes, and the checked settings and orders that follow from them."""

    folder: Folder
    manifest: Manifest

    @cached_property
    def tokenizer(self) -> TokenizerEntry:
        return self.manifest.tokenizer.used_by(self.manifest.recipe)

    def tokenizer_json(self) -> bytes:
        return read_tokenizer(self.folder.url, self.manifest.tokenizer)

    @cached_property
    def data(self) -> Data:
        version = version_of(self.manifest)
        return Data(
            self.folder, self.tokenizer, [StoredSource(self.folder, each, version) for each in self.manifest.sources]
        )

    def choose(
        self, changes: Mapping[str, Any], split: Split = "train", source: str | None = None, mixed: bool = True
    ) -> Chosen:
        """The sources and their weights at the recipe's row settings with these `changes`, or only one `source`."""
        own = {source.name: source.weight for source in self.manifest.sources if source.weight is not None}
        settings = with_row_settings(self.manifest.rows, changes)
        if split != "train" or source is not None or not mixed:
            settings, own = replace(settings, weights=None, stages=()), {}
        settings = settings if split == "train" else replace(settings, where=None, exclude=())
        chosen = choose(self.data, settings, own or None, source)
        self._refuse_moved_lines(settings.exclude, chosen.settings.exclude)
        if not mixed:  # its documents are read without an order, which would see to this
            chosen.order(self.data).confirm_exclusions(scan=True)
        return chosen

    def selected(self, chosen: Chosen, split: Split) -> Iterator[tuple[Source, Unit, Ints]]:
        """Each unit of the chosen sources in input order, with the numbers of the documents that are left of it."""
        for source in chosen.sources:
            selection = Selection.of(source, split, chosen.settings)
            for unit in all_units(source):
                if selection:
                    yield source, unit, Sieve(source, split, selection).chosen(unit, selection.value)
                else:
                    yield source, unit, kept_documents(self.folder, unit.shard, split)

    def _refuse_moved_lines(self, written: tuple[str, ...] | str, entries: Iterable[str]) -> None:
        """An entry that an earlier version had, or that was listed before this one, must name the same record."""
        if not (Exclusions(list(entries)).lines and all(map(can_be_scanned, self.data.sources))):
            return
        paths = [files.absolute(written), self.folder.join(MANIFEST)] if isinstance(written, str) else []
        is_older = paths and all(map(os.path.exists, paths)) and os.path.getmtime(paths[0]) < os.path.getmtime(paths[1])
        for version in earlier_versions(self.folder.url):
            earlier = StoredDataset(self.folder, opened_in(self.folder, read_version(self.folder.url, version)))
            listed = earlier.manifest.rows.exclude
            known = set(entries) if is_older else set(entries).intersection(() if isinstance(listed, str) else listed)
            if entry := moved_line(self.data, earlier.data.sources, known):
                raise changed_line_error(entry)

    def sources(self, name: str | None) -> list[SourceEntry]:
        """The source with this name, or all of them."""
        sources = [source for source in self.manifest.sources if name in (None, source.name)]
        if not sources:
            hint = suggestion(str(name), (source.name for source in self.manifest.sources))
            hint += f' For the split, pass split="{name}".' if name in SPLITS else ""
            raise UsageError(f'{files.display(self.folder.url)} has no source "{name}". {hint}')
        return sources
