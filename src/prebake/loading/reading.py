"""One source as a run reads it: window after window, pass after pass."""

import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple

from prebake.errors import DataError, MissingFile
from prebake.loading.selection import COUNTS, Selection, Sieve, selected_spans
from prebake.loading.sources import Source, Units
from prebake.loading.window import BlockUnits, Window
from prebake.order.arrays import Ints, batches
from prebake.order.mixing import Counted, Cursor
from prebake.order.permutation import Permutation
from prebake.order.progress import WHOLE, Progress
from prebake.order.spans import NO_SPANS, common, united
from prebake.order.windows import BLOCK_ROWS, Passes, Piece, Place, Planned, Sizes
from prebake.recipe.schema import RowSettings, Split
from prebake.store.index import stored_sizes
from prebake.store.packing import Packer, block_key
from prebake.store.tensors import close_descriptors

SMALL = 256 * 2**20  # stored bytes of data that is packed in a moment
_KEPT_BLOCKS = 4096  # of windows that were read before, for a reader that jumps about
_SHARED_WINDOWS = 4
_PACKED_AHEAD = 32  # blocks; a smaller window is packed too quickly to be worth a thread


class Seen(NamedTuple):
    """What `info` can learn from a window."""

    share: float  # of the whole pass
    counts: Counter[str]  # of its packing, with the documents before packing under "kept_"
    skips: Counter[str]
    notes: Counter[str]


class Earlier(NamedTuple):
    """What a pass read under another selection: the documents of that which lie in the `progress`."""

    selection: Selection
    epoch: int
    progress: Progress


class Opened(NamedTuple):
    window: Window
    planned: Planned
    counted: Counted


class Reading:
    """The windows of a source at some row `settings`. `progress` is what pass `epoch` read before the run changed.

    With `sampled`, a pass is its first window alone, which is spread over the whole source.
    """

    def __init__(
        self,
        source: Source,
        split: Split,
        settings: RowSettings,
        sizes: Sizes,
        epoch: int = 0,
        progress: bytes = b"",
        sampled: bool = False,
    ) -> None:
        self.source, self.split, self.settings, self.sizes = source, split, settings, sizes
        self.epoch, self.progress, self.sampled = epoch, progress, sampled
        self.packer = Packer(split, settings, source.fine_tuning, counts_sharing=source.fine_tuning and self._is_small)
        self.key: tuple[int | str, ...] = settings.seed, source.base  # the values of a source need the same blocks
        self.selection = Selection.of(source, split, settings)
        self.earlier: Sequence[Earlier] = ()
        self.repeat = settings.repeat.get(source.name, settings.repeat.get(source.base, 1))
        self.seen: dict[Place, Seen] = {}  # of windows that were packed here, in one pass
        self._opened: dict[Place, Opened] = {}  # the latest last
        self._held: Place | None = None
        self._ahead: dict[tuple[int, Place], Future[Opened]] = {}  # by process, since a fork has no such thread

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.source, self.split, self.settings, self.sizes, self.epoch, self.progress, self.sampled
        return Reading, arguments, {"key": self.key, "selection": self.selection, "earlier": self.earlier}

    @cached_property
    def passes(self) -> Passes:
        key = self.key if self.settings.shuffle or self.sampled else None
        progress = Progress.decode(self.progress) if self.progress else None
        return Passes(self.source, stored_sizes(self.source, self.split), self.sizes, key, self.epoch, progress)

    @property
    def has_stored_counts(self) -> bool:
        totals = self.source.totals.get(self.split)
        whole = self.split == "train" or not self.settings.shuffle  # a sample of validation rows is packed otherwise
        return bool(
            whole and not self.selection and totals and totals.packing == self.packer.key_with(self.sizes.block)
        )

    @cached_property
    def sieve(self) -> Sieve:
        return Sieve(self.source, self.split, self.selection)

    @property
    def has_seen_all(self) -> bool:
        """Whether the windows that were packed here make up a whole pass."""
        return sum(seen.share for seen in list(self.seen.values())) > 1 - 1e-9

    def has_begun(self, epoch: int) -> bool:
        """Whether some of this pass was read before the run changed."""
        return bool(self.passes.progress_in(epoch)) or any(each.epoch == epoch for each in self.earlier)

    def has_rows(self) -> bool:
        place = Place()
        while not (place.epoch or (counted := self.open(place).counted).rows):
            place = counted.following
        return not place.epoch

    def open(self, place: Place) -> Opened:
        if not (opened := self._opened.get(place)):
            if ahead := self._ahead.pop((os.getpid(), place), None):
                with suppress(Exception):  # it is met again below, where it belongs
                    opened = ahead.result()
            while not opened:
                try:
                    opened = self._open(place)
                except MissingFile as error:
                    self.source.recover(error)
                    close_descriptors()
            kept, blocks = {place: opened}, len(opened.window.blocks)
            for other, earlier in reversed(self._opened.copy().items()):
                if len(kept) > 1 and (
                    self.source.growing or (blocks := blocks + len(earlier.window.blocks) + 8) > _KEPT_BLOCKS
                ):
                    break
                if len(kept) == 1 or other.epoch == place.epoch or not self._is_packed_anew:
                    kept[other] = earlier
            self._opened = dict(reversed(kept.items()))
        return opened

    def locate(self, cursor: Cursor, offsets: Ints, epoch: int) -> tuple[Window, Ints]:
        """The window of a cursor as this pass has it, and the rows of that which stand at these offsets."""
        assert cursor.window
        # A window that holds a whole pass serves the later ones too, unless each is packed anew.
        place = Place(epoch) if self._is_packed_anew and epoch != cursor.place.epoch else cursor.place
        window, planned, counted = self.open(place)
        if (counted.checksum, counted.rows) != (cursor.window.checksum, cursor.window.rows):
            raise DataError(
                f'Source "{self.source.name}" now gives other documents than when this run counted them.\n'
                "Leave the input files as they are while a run reads them, and make a transform always give the same."
            )
        self.source.touch()
        if place != self._held:
            self._held = place
            self._look_ahead(planned, counted.whole)
        if self.settings.shuffle:
            offsets = Permutation(window.rows, *self.key, epoch, cursor.place.window)(offsets)
        return window, offsets

    def progress_at(self, cursor: Cursor) -> Progress:
        """What the pass of this cursor has read."""
        progress = self.passes.before(cursor.place)
        if cursor.window and cursor.offset:
            window, rows = self.locate(cursor, np.arange(cursor.offset), cursor.place.epoch)
            for (task, unit), spans in window.spans(rows).items():
                progress.add(task, unit, spans)
        return progress

    def sample(self) -> list[Seen]:
        """The windows of one pass that have been packed here: all of a small source, and at least one of any."""
        whole = self._is_small
        if not self.seen or (whole and not self.has_seen_all):
            fresh = self
            if self.progress or self.earlier or self.seen:
                fresh = Reading(self.source, self.split, self.settings, self.sizes, sampled=self.sampled)
            place = fresh.open(Place()).planned.following
            while whole and not place.epoch:
                place = fresh.open(place).planned.following
            self.seen = fresh.seen
        return list(self.seen.values())

    def forget(self) -> None:
        """Some file is gone, so no open window can be trusted."""
        self._opened, self._ahead, self._held = {}, {}, None

    @property
    def _is_small(self) -> bool:
        return not self.source.growing and stored_sizes(self.source, self.split).sum() <= SMALL

    @property
    def _is_packed_anew(self) -> bool:
        return self.settings.packing == "concat" and self.settings.shuffle and self.split == "train"

    def _open(self, place: Place) -> Opened:
        planned, found = self._plan(place)
        if self.sampled:
            planned = planned._replace(following=Place(place.epoch + 1), share=1.0, whole=True)
        together = planned.blocks if self.split == "train" else [[piece for block in planned.blocks for piece in block]]
        blocks = [block for pieces in together if (block := self._block(pieces, found, place.epoch)).units]
        packer = self.packer._replace(shuffle=(*self.key, place.epoch)) if self._is_packed_anew else self.packer
        window = Window(self.source, packer, self._filled(blocks) if self.selection else blocks)
        if not any(block.stored for block in blocks):
            self._note(place, window, found, planned)
        whole = planned.whole and window.rows > 0 and all(each.epoch < place.epoch for each in self.earlier)
        amount = window.total_tokens if self.settings.mix_by == "tokens" else window.documents
        counts = window.rows, window.total_tokens, max(amount, bool(window.rows))
        return Opened(window, planned, Counted(*counts, planned.following, planned.share, whole, window.checksum))

    def _plan(self, place: Place) -> tuple[Planned, dict[Piece, Units]]:
        """The window at a place, and its units. The values of a finished source mostly have the same."""
        found: dict[Piece, Units] = {}

        def count_units(pieces: list[Piece]) -> list[int]:
            found.update(zip(pieces, self.source.units(pieces), strict=True))
            return [len(found[piece]) for piece in pieces]

        self.source.begin_window()
        if self.source.growing or not self.selection.by:
            return self.passes.window(place, count_units), found
        key = place, self.sizes, self.key, self.settings.shuffle, self.epoch, self.progress
        if not (known := self.sieve.memory.windows.get(key)):
            known = self.passes.window(place, count_units), found
            self.sieve.memory.windows = dict([*self.sieve.memory.windows.items(), (key, known)][-_SHARED_WINDOWS:])
        return known

    def _block(self, pieces: Sequence[Piece], found: dict[Piece, Units], epoch: int) -> BlockUnits:
        block, chosen, progress = BlockUnits([], [], []), [], self.passes.progress_in(epoch)
        for piece in pieces:
            for number, unit in enumerate(found[piece], piece.first):
                read = progress.of(piece.task, number) if progress else NO_SPANS
                if not (unit and unit.shard.counts(self.split).documents) or np.array_equal(read, WHOLE):
                    continue
                if self.selection:
                    if not len(own := self.sieve.chosen(unit, self.selection.value)):
                        continue
                    chosen.append(own)
                for earlier in (each for each in self.earlier if each.epoch == epoch):
                    spans = WHOLE if earlier.progress.finished[piece.task] else earlier.progress.of(piece.task, number)
                    if len(spans):
                        read = united(
                            read, common(spans, selected_spans(self.source, self.split, earlier.selection, unit))
                        )
                block.numbers.append((piece.task, number))
                block.units.append(unit)
                block.read.append(read)
        if (
            self.split == "train"
            and self.has_stored_counts
            and not self._is_packed_anew
            and not any(map(len, block.read))
        ):
            stored = self.source.stored_block(pieces[0])
            if stored and stored.key == block_key([unit.shard for unit in block.units]):
                return block._replace(stored=stored)
        return block._replace(chosen=chosen)

    def _filled(self, blocks: list[BlockUnits]) -> list[BlockUnits]:
        """Blocks of which a selection leaves little are joined, or their rows would be mostly padding."""
        value, column = self.selection.value, COUNTS.index("tokens")
        tokens = (sum(int(self.sieve(unit).counts[value][column]) for unit in block.units) for block in blocks)
        joined = []
        for some in batches(tokens, BLOCK_ROWS * self.settings.seq_len, len(blocks)):
            numbers, units, read, _, chosen = zip(*blocks[some], strict=True)
            joined.append(BlockUnits([*chain(*numbers)], [*chain(*units)], [*chain(*read)], None, [*chain(*chosen)]))
        return joined

    def _note(self, place: Place, window: Window, found: dict[Piece, Units], planned: Planned) -> None:
        units = {(p.task, n): unit for p in found for n, unit in enumerate(found[p], p.first) if unit}
        self.source.tell(units, window.counts, planned.following.epoch > place.epoch)
        if self.has_begun(place.epoch) or any(other.epoch != place.epoch for other in self.seen.copy()):
            return
        seen = Seen(self.passes.share_of(place, planned), window.counts.copy(), Counter(), Counter())
        for unit in units.values():
            shard, built, counts = unit.shard, unit.built, astuple(unit.shard.kept(self.split))
            if self.selection:
                counts = tuple(map(int, self.sieve(unit).counts.get(self.selection.value, ())))
            seen.counts.update({f"kept_{name}": count for name, count in zip(COUNTS, counts, strict=False)})
            if built:
                seen.skips.update(built.skips)
                seen.skips.update(shard.drops.reasons if shard.drops else {})
                seen.notes.update(built.notes)
                seen.counts.update(records=built.records)
        self.seen[place] = seen

    def _look_ahead(self, planned: Planned, whole: bool) -> None:
        """Have the next window built, or else packed, while this one is read."""
        pieces, following = [piece for block in planned.blocks for piece in block], planned.following
        goes_on = not whole and (self.split == "train" or not following.epoch)
        self.source.hold(pieces, partial(self.passes.first_pieces, following) if goes_on else list)
        unstored = not self.source.growing and (self._is_packed_anew or not self.has_stored_counts)
        if goes_on and unstored and len(planned.blocks) >= _PACKED_AHEAD and following not in self._opened:
            future: Future[Opened] = Future()
            self._ahead = {(os.getpid(), following): future}
            threading.Thread(
                target=self._open_ahead, args=(following, future), name="prebake-ahead", daemon=True
            ).start()

    def _open_ahead(self, place: Place, future: Future[Opened]) -> None:
        try:
            future.set_result(self._open(place))
        except Exception as error:
            future.set_exception(error)
