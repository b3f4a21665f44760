"""An open dataset as prebake's own packages see it. Users get a `Dataset`, which wraps one."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

from prebake import files
from prebake.errors import UsageError, suggestion
from prebake.loading.order import Order
from prebake.loading.sources import Data, StoredSource
from prebake.order.reading import Weights
from prebake.recipe.schema import SPLITS, RowSettings, Split
from prebake.recipe.values import check_stages, with_row_settings
from prebake.store.folder import Folder
from prebake.store.manifest import Manifest, SourceEntry, TokenizerEntry, version_of
from prebake.store.tokenizer import read_tokenizer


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

    def order(self, split: Split, names: Collection[str], weights: Weights, changes: Mapping[str, Any]) -> Order:
        """The order of the rows of the sources with these names, at the recipe's row settings with these `changes`."""
        settings = self.settings(changes)
        order = Order(self.data, [each for each in self.data.sources if each.name in names], weights, "train", settings)
        return order if split == "train" else order.held_out(settings.num_rows if "num_rows" in changes else None)

    def settings(self, changes: Mapping[str, Any]) -> RowSettings:
        """The recipe's row settings with these `changes`."""
        settings = with_row_settings(self.manifest.rows, changes)
        check_stages(settings.stages, [source.name for source in self.manifest.sources], "row settings")
        return settings

    def sources(self, name: str | None) -> list[SourceEntry]:
        """The source with this name, or all of them."""
        sources = [source for source in self.manifest.sources if name in (None, source.name)]
        if not sources:
            hint = suggestion(str(name), (source.name for source in self.manifest.sources))
            hint += f' For the split, pass split="{name}".' if name in SPLITS else ""
            raise UsageError(f'{files.display(self.folder.url)} has no source "{name}". {hint}')
        return sources

    def weights(self, given: Mapping[str, float] | None) -> dict[str, float] | None:
        """The given weights once they are checked, or else the recipe's."""
        if given is None:
            stored = {source.name: source.weight for source in self.manifest.sources if source.weight is not None}
            return stored or None
        if not isinstance(given, Mapping):
            raise UsageError('weights must map the names of sources to numbers, such as {"web": 0.9, "chat": 0.1}.')
        for name, weight in given.items():
            self.sources(str(name))
            if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
                raise UsageError(f'The weight of source "{name}" cannot be {weight!r}. Give a number, 0 or more.')
        for source in self.manifest.sources:
            if source.name not in given:
                raise UsageError(f'Source "{source.name}" has no weight. Give one to every source; 0 leaves it out.')
        if not any(given.values()):
            raise UsageError("All weights are 0. Give at least one source a weight above 0.")
        return {source.name: float(given[source.name]) for source in self.manifest.sources}
