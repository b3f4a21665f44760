"""One source's rows of one split, as its pages describe them."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prebake.order.arrays import Ints, groups, offsets_of, ranges, run_of
from prebake.places import Origin
from prebake.recipe.schema import RowSettings, Split
from prebake.store.folder import Folder
from prebake.store.lazy_shards import with_documents
from prebake.store.manifest import Page
from prebake.store.origins import SourceShards, origins_of
from prebake.store.pages import group_blocks
from prebake.store.shard import ShardReader

_RESIDENT_SIZE = 32 * 2**20  # pages up to this size in all are kept in memory; larger ones are read row by row


class Layout:
    """Rows in stored order. `folder` holds the shards and `pages_folder` the pages. Pickles without data.

    If the pages cover only some of the source's shards, `numbers` holds their positions in it.
    """

    def __init__(
        self,
        folder: Folder,
        pages_folder: Folder,
        source: SourceShards,
        pages: Sequence[Page],
        split: Split,
        settings: RowSettings,
        numbers: Sequence[int] | None = None,
    ) -> None:
        self.folder = folder
        self.pages_folder = pages_folder
        self.source = source
        self.pages = pages
        self.split = split
        self.settings = settings
        self._numbers = numbers
        self._first_row = offsets_of([sum(page.block_rows) for page in pages])
        self._first_shard = offsets_of([page.counts["shards"] for page in pages])
        # Pages number only the shards that have documents in the split. Mostly that is all of them, or none.
        listed = self._first_shard[-1]
        shards = source.shards if numbers is None else [source.shards[n] for n in numbers]
        self.shards = shards if listed == len(shards) else with_documents(shards if listed else (), split)
        self.rows = int(self._first_row[-1])
        self._resident: dict[tuple[int, str], NDArray[Any]] | None = None
        if sum(page.size for page in pages) <= _RESIDENT_SIZE:
            self._resident = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, (
            self.folder,
            self.pages_folder,
            self.source,
            self.pages,
            self.split,
            self.settings,
            self._numbers,
        )

    @cached_property
    def counts(self) -> Counter[str]:
        """The sums of the pages' counts. Here `tokens` includes any overlap, and `trained_tokens` are labels."""
        counts: Counter[str] = Counter()
        for page in self.pages:
            counts.update(page.counts)
        return counts

    @cached_property
    def stored(self) -> dict[str, int]:
        """The counts of the documents, each once and before any packing."""
        documents = tokens = trained = 0
        for shard in self.shards:
            counts = shard.kept(self.split)
            documents += counts.documents
            tokens += counts.tokens
            trained += counts.trained_tokens
        return {"documents": documents, "tokens": tokens, "trained_tokens": trained}

    def blocks(self) -> tuple[Ints, Ints]:
        """The rows of each block, and the bytes of its shards."""
        rows = list(chain.from_iterable(page.block_rows for page in self.pages))
        sizes = [sum([shard.size for shard in block]) for block in group_blocks(self.shards, self.split, self.settings)]
        return np.array(rows, np.int64), np.array(sizes, np.int64)

    def tokens(self, rows: Ints) -> Ints:
        """For each row its tokens and its trained tokens."""
        return self._entries(rows)[1][:, 2:]

    def segments(self, rows: Ints) -> tuple[Ints, Ints]:
        """How many segments each row has, and for all of those: shard, first token, tokens, tokens without a label."""
        pages, entries = self._entries(rows)
        counts = entries[:, 1]
        segments = self._gather("segments", pages, entries[:, 0], counts)
        segments[:, 0] += np.repeat(self._first_shard[pages], counts)
        return counts, segments

    def page_with(self, shard: int) -> tuple[range, Ints, Ints]:
        """The shards of the page that has this one, the row of each of its segments, and those as `segments` gives."""
        page = int(run_of(self._first_shard, np.array(shard)))
        file, shards = self.pages_folder.open(self.pages[page]), range(*self._first_shard[page : page + 2])
        segments = file.read("segments").astype(np.int64)
        segments[:, 0] += shards.start
        rows = np.repeat(np.arange(*self._first_row[page : page + 2]), file.read("rows")[:, 1].astype(np.int64))
        return shards, rows, segments

    def trace(self, row: int) -> list[tuple[Origin | None, int]]:
        """For each segment of a row, its origin and its number of tokens."""
        traced = []
        for shard, start, length, _ in self.segments(np.array([row]))[1].tolist():
            document = int(run_of(ShardReader(self.folder.open(self.shards[shard])).offsets(), start))
            origin = origins_of(self.folder, self.source, self._numbers_in_source[shard]).of(document)
            traced.append((origin, length))
        return traced

    @cached_property
    def _numbers_in_source(self) -> Sequence[int]:
        if self._numbers is not None:
            return self._numbers
        if len(self.shards) == len(self.source.shards):
            return range(len(self.shards))
        return [number for number, shard in enumerate(self.source.shards) if shard.counts(self.split).documents]

    def _entries(self, rows: Ints) -> tuple[Ints, Ints]:
        pages = run_of(self._first_row, rows)
        return pages, self._gather("rows", pages, rows - self._first_row[pages], np.ones_like(rows))

    def _gather(self, name: str, pages: Ints, starts: Ints, counts: Ints) -> Ints:
        """Runs of one of the pages' tables, joined."""
        if self._resident is None:
            runs = zip(pages.tolist(), starts.tolist(), (starts + counts).tolist(), strict=True)
            slices = [(self.pages[page], name, start, stop) for page, start, stop in runs]
            self.pages_folder.prefetch(slices)
            parts = [self.pages_folder.open(page).read(name, start, stop) for page, _, start, stop in slices]
            return np.concatenate(parts, dtype=np.int64)
        wanted = ranges(starts, counts)
        result = np.empty((len(wanted), 4), np.int64)
        for page, indices in groups(np.repeat(pages, counts)):
            if (page, name) not in self._resident:
                self._resident[page, name] = self.pages_folder.open(self.pages[page]).read(name)
            result[indices] = self._resident[page, name].take(wanted[indices], axis=0)
        return result
