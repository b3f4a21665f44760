"""Where the shards of a source come from: a finished dataset's index, or the receipts of a build."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from prebake.errors import MissingFile, StorageError
from prebake.order.windows import Piece
from prebake.places import Place
from prebake.store.companion import ShardOrigins
from prebake.store.folder import Folder
from prebake.store.index import Fingerprint, Listing, StoredBlock
from prebake.store.manifest import ColumnFacts, SourceEntry, TokenizerEntry, Totals, opened_in, version_of
from prebake.store.outline import BuiltUnit, Outline, Receipt, SourceOutline, read_outline, read_units
from prebake.store.shard import Shard
from prebake.store.versions import earlier_versions, read_version

NO_VALUE = "(missing)"  # in the name of the source that `by` makes of documents without a value


class _Cache(dict[Any, Any]):
    """A dict that pickles as an empty one."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()


class Unit(NamedTuple):
    shard: Shard
    origins: ShardOrigins
    built: BuiltUnit | None = None  # only while a source is growing
    task: int = 0  # likewise


Units = list[Unit | None]  # those of a piece; None stands for one without documents


class Gone(Exception):
    """An earlier version of the data is needed, and is not there."""


class Source:
    """The tasks of one source. A `growing` one may have to wait for them to be built."""

    growing = False
    name: str
    kind: str
    fine_tuning: bool
    unit_size: int
    folder: Folder
    fingerprint: Fingerprint
    version: str  # of the manifest or the outline
    totals: Mapping[str, Totals] = {}  # by split, once they are known
    kept: Mapping[str, ColumnFacts | None] = {}  # its columns, with their facts once those are known
    by: str | None = None  # a source that `by` has made reads only the documents with one `value` in this column
    value = ""

    @property
    def base(self) -> str:
        """The name of the source in the recipe."""
        return self.name.removesuffix(f"/{self.value or NO_VALUE}") if self.by else self.name

    @property
    def digests(self) -> dict[str, str]:
        """What stands for the values of each kept column, once those are known."""
        return {name: facts.digest for name, facts in self.kept.items() if facts}

    @cached_property
    def shared(self) -> dict[Any, Any]:
        """What the parts of a source work out once for all of them."""
        return _Cache()

    def part(self, by: str | None, value: str) -> Self:
        """The source of one value in a column, or without a column the whole."""
        part = copy.copy(self)
        name = f"{self.base}/{value or NO_VALUE}" if by else self.base
        vars(part).update(name=name, by=by, value=value, shared=self.shared)
        return part

    def first_line(self, unit: Unit, place: Place, last: int) -> int:
        """The number of the first line of a byte range whose place lacks it. Any number above `last` may stand in."""
        lines, task, start = 0, unit.task, place.start
        while start and lines <= last:
            task -= 1
            earlier = [unit.built for unit in self.units([Piece(task)])[0] if unit and unit.built]
            if earlier:  # no line begins in a range that lies within a long record
                lines, start = lines + sum(built.lines for built in earlier), earlier[0].places[0].start
        return lines + 1

    def column(self, name: str) -> Any:
        """As `Index.column`. The "contents" are None while the source is growing."""
        raise NotImplementedError

    def extents(self, tasks: Sequence[int]) -> list[int]:
        raise NotImplementedError

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        raise NotImplementedError

    def stored_block(self, first: Piece) -> StoredBlock | None:
        """The packing that was stored for the block which begins with this piece."""
        return None

    def expect(self, pieces: Callable[[], list[Piece]]) -> None:
        """These are about to be asked for, so they may be built together with those of other sources."""

    def begin_window(self) -> None:
        """The pieces that are asked for next belong to another window."""

    def touch(self) -> None:
        """Rows of this source are still being read."""

    def hold(self, pieces: Sequence[Piece], ahead: Callable[[], list[Piece]]) -> None:
        """These are being read, so they must be kept, and those `ahead` are best built now."""

    def tell(self, units: Mapping[tuple[int, int], Unit], counts: Counter[str], ends_pass: bool) -> None:
        """A window of these units, by task and number, has been packed with these counts."""

    def recover(self, error: MissingFile) -> None:
        """A read hit a missing file. Raise the error, or return if asking for its piece will bring it back."""
        raise error


class StoredSource(Source):
    """A source of a finished dataset."""

    def __init__(self, folder: Folder, entry: SourceEntry, version: str) -> None:
        self.folder, self.entry, self.version = folder, entry, version
        self.name, self.kind, self.fine_tuning = entry.name, entry.kind, entry.fine_tuning
        self.unit_size, self.fingerprint, self.totals = entry.unit_size, entry.fingerprint, entry.totals
        self.kept = entry.columns

    def column(self, name: str) -> Any:
        return self.entry.index.column(name)

    def extents(self, tasks: Sequence[int]) -> list[int]:
        return list(self.entry.index.extents(tasks))

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        return [[None if at is None else self.unit(at) for at in self.entry.index.units(piece)] for piece in pieces]

    def unit(self, position: int) -> Unit:
        shard = self.entry.shards[position]
        return Unit(shard, ShardOrigins(self.folder, self.base, self.entry.origins, position, shard.companion))

    def stored_block(self, first: Piece) -> StoredBlock | None:
        block: StoredBlock | None = self.entry.index.tasks[first.task].blocks.get(first.first)
        return block


class OutlinedSource(Source):
    """A source of a build, as far as that has left receipts."""

    def __init__(self, folder: Folder, outline: Outline, source: SourceOutline, version: str) -> None:
        self.folder, self.outline, self.version = folder, source, version
        self.name, self.kind, self.fine_tuning = source.name, source.kind, source.fine_tuning
        self.unit_size, self.test_sets = outline.recipe["unit_size"], outline.test_sets
        self.kept = dict.fromkeys(source.keep)
        self.fingerprint = Fingerprint.of(Listing(*map(self.column, Listing._fields)), outline.test_sets)

    def column(self, name: str) -> Any:
        return (
            None
            if name == "contents"
            else np.array(getattr(self.outline, name), np.uint8 if name == "splits" else np.int64)
        )

    def extents(self, tasks: Sequence[int]) -> list[int]:
        return [self._receipt(Piece(task, 0, 1)).extent for task in tasks]

    def units(self, pieces: Sequence[Piece]) -> list[Units]:
        return [self.of_built(piece, self._receipt(piece).units) for piece in pieces]

    def of_built(self, piece: Piece, units: Sequence[BuiltUnit]) -> Units:
        origins = (
            ShardOrigins(self.folder, self.base, u.places, n, u.shard.companion)
            for n, u in enumerate(units, piece.first)
        )
        return [Unit(unit.shard, own, unit, piece.task) for unit, own in zip(units, origins, strict=True)]

    def _receipt(self, piece: Piece) -> Receipt:
        if not (receipt := read_units(self.folder, self.outline.receipts[piece.task], piece.first, piece.stop)):
            raise Gone
        return receipt


class Data(NamedTuple):
    """What a run reads from: a dataset, or a build that is under way."""

    folder: Folder
    tokenizer: TokenizerEntry
    sources: Sequence[Source]

    @property
    def growing(self) -> bool:
        return any(source.growing for source in self.sources)

    def earlier(self, hint: str) -> Iterator[Source]:
        """The sources of the versions that the folder keeps, beginning with the one that `hint` names."""
        if outline := read_outline(self.folder, hint):
            yield from (OutlinedSource(self.folder, outline, source, hint) for source in outline.sources)
        for version in (*sorted(earlier_versions(self.folder.url), key=lambda version: version != hint), None):
            with suppress(StorageError):
                manifest = opened_in(self.folder, read_version(self.folder.url, version))
                yield from (StoredSource(self.folder, entry, version_of(manifest)) for entry in manifest.sources)
