"""From the places of an order to cursors, and from cursors to sources that have changed since."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from prebake.loading.changes.earlier import Earlier
from prebake.loading.changes.rest import Rest
from prebake.loading.changes.saved import Cursor, Portion, Stint, parsed
from prebake.loading.layout import Layout
from prebake.loading.repack import layout_of
from prebake.recipe.schema import RowSettings
from prebake.store.manifest import SourceEntry


class Reached(NamedTuple):
    """A source's cursor at the start of an order, the rows of one of its passes, and its place now."""

    cursor: Cursor
    rows: int
    place: int

    @property
    def passes_done(self) -> int:
        return max(self.cursor.epoch, self.place // self.rows) if self._passed_on else self.cursor.epoch

    @property
    def between_passes(self) -> bool:
        return self._passed_on and not self.place % self.rows

    @property
    def _passed_on(self) -> bool:
        return self.place >= (self.cursor.epoch + 1) * self.rows


def moved_on(sources: Sequence[Reached], weighted: bool) -> list[Cursor]:
    """The cursors of these sources as they stand now.

    A source that has just ended a pass is still in it, so that added files come before its old ones come again. Without
    weights, that holds only if the other sources have not begun the next epoch.
    """
    epoch = min((each.passes_done for each in sources), default=0) - all(each.between_passes for each in sources)
    cursors = []
    for each in sources:
        own = each.passes_done - (each.between_passes and (weighted or each.passes_done > epoch))
        rest = each.cursor.rest if each.passes_done == each.cursor.epoch else ()
        cursors.append(replace(each.cursor, place=each.place, epoch=own, rest=rest))
    return cursors


def data_of(name: str, portions: Sequence[Portion], earlier: Earlier) -> dict[str, SourceEntry]:
    """The versions of a source that these portions are read from, by their fingerprints."""
    needed = (data for portion in portions for data in (portion.data, portion.added_to) if data)
    return {data: earlier.source(name, data).sources[0] for data in needed}


def carried_over(cursor: Cursor, fresh: Cursor, source: SourceEntry, layout: Layout, earlier: Earlier) -> Cursor:
    """A saved `cursor`, moved to the source as it is now. `fresh` is the cursor that it would have in a new run."""
    if (cursor.data, cursor.settings) == (fresh.data, fresh.settings):
        return cursor
    folder, split, epoch = layout.folder, layout.split, cursor.epoch
    found = earlier.source(source.name, cursor.data)
    if cursor.data != fresh.data:
        earlier.growth(found, found.sources[0], source)  # refuses any other change

    former_rows = layout_of(folder, found.sources[0], split, parsed(cursor.settings, RowSettings)).rows
    left = (epoch + 1) * former_rows - cursor.place
    if not cursor.rest and left == former_rows:
        return replace(fresh, place=epoch * layout.rows, epoch=epoch)

    def rest_of(portions: Sequence[Portion]) -> Rest:
        return Rest(folder, split, data_of(source.name, portions, earlier), portions, epoch)

    rest = rest_of(cursor.rest or [Portion(cursor.data, (Stint(cursor.settings, cursor.window),))])
    portions, stint = rest.portions_after(rest.rows - left), Stint(fresh.settings, fresh.window)
    if cursor.settings != fresh.settings:
        portions = [
            replace(portion, stints=(*(old for old in portion.stints if old.taken), stint)) for portion in portions
        ]
    if cursor.data != fresh.data:
        portions.append(Portion(fresh.data, (stint,), added_to=cursor.data))
    rest = rest_of(portions)
    portions = _sharing_window(portions, rest.left, stint)
    return replace(fresh, place=(epoch + 1) * layout.rows - rest.rows, epoch=epoch, rest=tuple(portions))


def _sharing_window(portions: Sequence[Portion], rows: Sequence[int], new: Stint) -> list[Portion]:
    """The portions that have rows. They are read side by side, so those that begin a `new` stint share its window."""
    return [
        replace(portion, stints=(*portion.stints[:-1], replace(new, window=new.window * count // sum(rows))))
        if portion.stints[-1] is new and new.window
        else portion
        for portion, count in zip(portions, rows, strict=True)
        if count
    ]


def without_ended_rests(cursors: Mapping[str, Cursor], reached: Mapping[str, Reached]) -> dict[str, Cursor]:
    """The cursors as a later state needs them. Once a rest has been read, nothing depends on its versions any more."""
    ended = {name for name, each in reached.items() if each.passes_done > each.cursor.epoch}
    return {name: replace(cursor, rest=()) if name in ended else cursor for name, cursor in cursors.items()}
