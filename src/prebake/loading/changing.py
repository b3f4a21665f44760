"""A run that changes notes what each pass has read, and starts a new order over what is left."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from prebake import files
from prebake.errors import DataError, UsageError, printable
from prebake.loading.carrying import (
    NO_TASK,
    EarlierSource,
    carried_over,
    covering,
    edited_tasks,
    revalued_tasks,
    same_tasks,
    tidied,
)
from prebake.loading.order import Order, SourceState
from prebake.loading.reading import Reading
from prebake.loading.selection import Selection, selected_spans
from prebake.loading.sources import NO_VALUE, Gone, Source
from prebake.loading.state import (
    reading_settings,
    source_state,
)
from prebake.order.mixing import Cursor, Mark
from prebake.order.progress import WHOLE, Progress
from prebake.order.spans import common, outside
from prebake.order.windows import Piece, Place
from prebake.recipe.schema import RowSettings, Split


def after_changes(
    order: Order, unchanged: Order, mark: Mark, edited: Mapping[str, EarlierSource | None], reread: bool
) -> Order:
    """The `order` from a mark of the `unchanged` run on. `edited` has the earlier version of what differs."""
    states, sources = dict(unchanged.states), {n: r.source for n, r in order.readings.items() if n in unchanged.states}
    cursors = {name: cursor.within_pass() for name, cursor in mark.cursors.items()}
    first_epoch = min((cursors[n].place.epoch // states[n].repeat for n in sources if n in cursors), default=0)
    present = {reading.source.base: reading.source for reading in order.readings.values()}
    later = {
        b: [new for s in own for new in _carried(unchanged, present[b], s, reread)] if b in present else list(own)
        for b, own in unchanged.earlier.items()
    }
    for name, source in sources.items():
        if name not in cursors:  # it has not been read yet
            del states[name]
            continue
        old, state, cursor = edited.get(name, source), states[name], cursors[name]
        # A source between two passes stays in the one that it has ended. So what was added comes before the old
        # documents come again, and without weights it waits for the others to end the epoch.
        stays = name in edited if order.weights else cursor.place.epoch // state.repeat > first_epoch
        if old and stays and cursor.place.epoch and not _has_begun(state, cursor):
            everything = Progress(np.ones(len(old.column("splits")), np.bool_)).encode()
            cursor = replace(cursor, place=Place(cursor.place.epoch - 1), window=None)
            state = replace(state, epoch=cursor.place.epoch, progress=everything)
        elif name not in edited and is_read_alike(order.readings[name], state):
            continue
        (progress, exact), reading = _progress(unchanged, old, source, state, cursor, reread), order.readings[name]
        read = later.setdefault(source.base, [])
        read += _as_earlier(reading, Selection(), before := cursor.place.epoch, exact)
        if (after := _pass_number(reading, *divmod(before, state.repeat))) != before:  # `repeat` has changed
            cursor = replace(cursor, place=Place(after))
            others = tuple(s.name for s in order.sources if s.name != name and s.base == source.base)
            for own in [own for own in read if own.epoch == before and own.bears_on(reading)]:
                read.remove(own)
                read += [replace(own, epoch=after, parts=(name,) if others else ())]
                if rest := tuple(n for n in own.parts or others if n != name):
                    read.append(replace(own, parts=rest))
        if state.selection != reading.selection:
            aside, progress = _set_aside(reading, state.selection, progress)
            read += _as_earlier(reading, state.selection, cursor.place.epoch, aside)
        states[name], cursors[name] = restarted(reading, cursor, progress)
    for base in present:
        later[base] = _merged(_divided_anew(order, unchanged, base, states, cursors, later.get(base, ()), reread))
    return changed(order, mark.row, states, cursors, later)


def changed(
    order: Order,
    row: int,
    states: Mapping[str, SourceState],
    cursors: Mapping[str, Cursor],
    earlier: Mapping[str, Sequence[SourceState]] = {},
) -> Order:
    """A new order from this row on, with each source taken up where its cursor stands."""
    cursors = {name: cursor.within_pass() for name, cursor in cursors.items()}
    if not order.weights:  # a source that joins does so in the epoch that is under way
        epoch = min((cursors[n].place.epoch // r.repeat for n, r in order.readings.items() if n in cursors), default=0)
        cursors = {name: Cursor(Place(epoch * reading.repeat)) for name, reading in order.readings.items()} | cursors
    states = {
        name: state if state.epoch == cursors.get(name, Cursor()).place.epoch else replace(state, progress=b"")
        for name, state in states.items()
    }
    passes = {(_base(name, state), cursors.get(name, Cursor()).place.epoch) for name, state in states.items()}
    earlier = {base: [state for state in own if (base, state.epoch) in passes] for base, own in earlier.items()}
    return order.resumed(states, [Mark(row, None, cursors)], earlier)


def restarted(reading: Reading, cursor: Cursor, progress: Progress) -> tuple[SourceState, Cursor]:
    """A source's state and cursor for a new order over what is left of the cursor's pass."""
    epoch = cursor.place.epoch
    state = replace(source_state(reading), epoch=epoch, progress=progress.encode() if progress else b"")
    return state, Cursor(Place(epoch), rows_before=cursor.rows_before + cursor.offset, tokens_before=cursor.tokens)


def needs_earlier_version(order: Order, name: str) -> UsageError:
    return UsageError(
        printable(
            f'Cannot resume: the data is not the same. Source "{name}" has changed, and only the version that the '
            f"state was saved on can tell what was read. {files.display(order.folder.url)} does not have that.\n"
            'Prepare that version there first, and then the present one. Or pass allow_changes="reread", to read '
            "again the part of this pass that is in doubt."
        )
    )


def _base(name: str, state: SourceState) -> str:
    return name.removesuffix(f"/{state.selection.value or NO_VALUE}") if state.selection.by else name


def is_read_alike(reading: Reading, state: SourceState) -> bool:
    how = reading_settings(reading.settings), reading.selection, reading.repeat
    return how == (state.settings, state.selection, state.repeat)


def _set_aside(reading: Reading, before: Selection, progress: Progress) -> tuple[Progress, Progress]:
    """Divide what was read under one selection: what only that can tell, and what holds for the present one too."""
    if not before.covers(reading.selection):
        return progress, Progress.none(len(progress.finished))
    aside = Progress(progress.finished)
    for task, read in progress.spans.items():  # a few exclusions must not leave a copy of the whole window behind
        for number, unit in enumerate(reading.source.units([covering(reading.source, task, read)])[0]):
            if unit:
                aside.add(
                    task,
                    number,
                    common(
                        progress.of(task, number),
                        outside(selected_spans(reading.source, reading.split, reading.selection, unit)),
                    ),
                )
    return aside, progress


def _as_earlier(reading: Reading, selection: Selection, epoch: int, progress: Progress) -> list[SourceState]:
    if not progress:
        return []
    return [replace(source_state(reading), selection=selection, epoch=epoch, progress=progress.encode())]


def _carried(order: Order, source: Source, state: SourceState, reread: bool) -> list[SourceState]:
    """What was read under an earlier selection, as tasks and tokens of the present source."""
    ours, theirs = source.fingerprint, state.fingerprint
    same_plan = (ours.shape, ours.plan) == (theirs.shape, theirs.plan)
    if (
        same_plan
        and theirs.content in ("", ours.content or theirs.content)
        and not has_other_values(order, source, state)
    ):
        return [state]
    try:
        old = EarlierSource(order.data, source, state)
        progress, exact = _carried_selection(order, Progress.decode(state.progress), old, source, state, reread)
    except Gone:
        if not reread:
            raise needs_earlier_version(order, source.base) from None
        return []
    state = replace(state, fingerprint=ours, version=source.version, digests=source.digests)
    both = (state.selection, progress), (Selection(), exact)
    return [replace(state, selection=selection, progress=own.encode()) for selection, own in both if own]


def _carried_selection(
    order: Order, progress: Progress, old: Source, new: Source, state: SourceState, reread: bool
) -> tuple[Progress, Progress]:
    """Carry over what was read under a state's selection, to a version whose columns may choose other documents.

    A finished task stands for the documents that the selection leaves of it. Where those are no longer the same,
    the task is taken out of the first result, and the second has the very tokens that were read.
    """
    split, selection = order.split, state.selection
    carried = carried_over(progress, old, new, split, reread)
    exact = Progress.none(len(carried.finished))
    if not (doubtful := revalued_tasks(old, new, state, progress)):
        return carried, exact
    read = carried_over(_selected(progress, old, doubtful, split, selection), old, new, split, reread)
    places = same_tasks(old, new)
    places[list(doubtful)] = NO_TASK
    tasks = np.setdiff1d(np.arange(len(carried.finished)), places).tolist()
    claimed = _selected(carried, new, tasks, split, selection)
    for task in tasks:
        own, others = read.spans.get(task, {}), claimed.spans.get(task, {})
        if own.keys() != others.keys() or not all(np.array_equal(own[unit], others[unit]) for unit in own):
            carried.finished[task] = False
            carried.spans.pop(task, None)
            exact.spans |= {task: own} if own else {}
    return carried, exact


def _selected(progress: Progress, source: Source, tasks: Iterable[int], split: Split, selection: Selection) -> Progress:
    """The tokens that a selection leaves of some progress, in these tasks."""
    selected = Progress.none(len(progress.finished))
    for task in (task for task in tasks if progress.finished[task] or task in progress.spans):
        piece = Piece(task) if progress.finished[task] else covering(source, task, progress.spans[task])
        for number, unit in enumerate(source.units([piece])[0]):
            if unit:
                read = WHOLE if progress.finished[task] else progress.of(task, number)
                selected.add(task, number, common(read, selected_spans(source, split, selection, unit)))
    return selected


def has_other_values(order: Order, source: Source, state: SourceState) -> bool:
    """Whether a column by which a state chose its documents has changed. Of a growing source, only what was read."""
    if source.version == state.version or not (names := state.selection.columns):
        return False
    if source.digests and state.digests:
        return any(source.digests.get(name) != state.digests.get(name) for name in names)
    if not (state.progress and (old := earlier_source(order, source, state))):
        return False
    return any(True for _ in edited_tasks(Progress.decode(state.progress), old, source, names))


def _merged(states: Sequence[SourceState]) -> list[SourceState]:
    """With one entry for all that a pass has read under one selection."""
    merged: dict[tuple[Selection, int, tuple[str, ...]], SourceState] = {}
    for state in states:
        if other := merged.get(key := (state.selection, state.epoch, state.parts)):
            ours, theirs = Progress.decode(state.progress), Progress.decode(other.progress)
            ours.finished |= theirs.finished
            for task, units in theirs.spans.items():
                for unit, spans in units.items():
                    ours.add(task, unit, spans)
            state = replace(state, progress=ours.encode())
        merged[key] = state
    return list(merged.values())


def _divided_anew(
    order: Order,
    before: Order,
    base: str,
    states: dict[str, SourceState],
    cursors: dict[str, Cursor],
    earlier: Sequence[SourceState],
    reread: bool,
) -> list[SourceState]:
    """If `by` has changed, put a source's present parts in the place of its former ones.

    Gives what those had read, together with what had been read `earlier`.
    """
    readings = [reading for reading in order.readings.values() if reading.source.base == base]
    former = {n: s for n, s in states.items() if _base(n, s) == base and s.selection.by != readings[0].selection.by}
    begun = {name: cursor for name in former if (cursor := cursors.pop(name, None))}
    for name in former:
        del states[name]
    if not begun:
        return list(earlier)
    passes = {name: divmod(cursor.place.epoch, former[name].repeat) for name, cursor in begun.items()}
    behind = min(passes.values())  # the epoch, and the pass within it, in which the present parts go on
    numbers = {begun[name].place.epoch for name in begun if passes[name] == behind}
    read = [replace(state, parts=()) for state in earlier if state.epoch in numbers]
    for name, cursor in begun.items():
        state = former[name]
        source = readings[0].source.part(state.selection.by, state.selection.value)
        progress = Progress(np.ones(len(source.column("splits")), np.bool_))  # it is in a later pass
        if passes[name] == behind:
            old = source if has_same_data(before, source, state, cursor) else earlier_source(order, source, state)
            progress, exact = _progress(before, old, source, state, cursor, reread)
            read += _as_earlier(readings[0], Selection(), 0, exact)
        read += _as_earlier(readings[0], state.selection, 0, progress)
    tokens = sum(cursor.tokens for cursor in begun.values())  # stages go by the sum
    for reading in readings:
        finished = Progress.none(len(reading.source.column("splits")))
        for state in (state for state in read if state.selection.covers(reading.selection)):
            finished.finished |= Progress.decode(state.progress).finished
        cursor, tokens = Cursor(Place(_pass_number(reading, *behind)), tokens_before=tokens), 0
        states[reading.source.name], cursors[reading.source.name] = restarted(reading, cursor, finished)
    return [
        own for state in read for own in _renumbered(state, readings, [states[r.source.name].epoch for r in readings])
    ]


def _renumbered(state: SourceState, readings: Sequence[Reading], numbers: Sequence[int]) -> list[SourceState]:
    """What was read, as belonging to the pass of one of these numbers for each of a source's parts."""
    parts: dict[int, list[str]] = {}
    for reading, number in zip(readings, numbers, strict=True):
        parts.setdefault(number, []).append(reading.source.name)
    return [replace(state, epoch=n, parts=tuple(names) if len(parts) > 1 else ()) for n, names in parts.items()]


def _pass_number(reading: Reading, epoch: int, within: int) -> int:
    return epoch * reading.repeat + min(within, reading.repeat - 1)


def _progress(
    order: Order, old: Source | None, new: Source, state: SourceState, cursor: Cursor, reread: bool
) -> tuple[Progress, Progress]:
    """What the pass of a cursor has read, in the present source and in the two parts of `_carried_selection`."""
    exact = nothing = Progress.none(len(new.column("splits")))
    if not _has_begun(state, cursor):
        return nothing, nothing
    try:
        if not old:
            raise Gone
        reading = _as_read(old, order, state)
        try:
            progress = reading.progress_at(cursor)
        except (Gone, DataError):  # the window is not to be had as it was
            if not reread:
                raise Gone from None
            progress = reading.passes.before(cursor.place)
        if old is not new:
            progress, exact = _carried_selection(order, progress, old, new, state, reread)
    except Gone:
        if reread:
            return nothing, nothing
        raise needs_earlier_version(order, new.name) from None
    return tidied(progress, new, order.split), exact


def _has_begun(state: SourceState, cursor: Cursor) -> bool:
    """Whether the pass of a cursor has read anything."""
    return bool(cursor.offset or cursor.place.window or (state.progress and state.epoch == cursor.place.epoch))


def has_same_data(order: Order, source: Source, state: SourceState, cursor: Cursor) -> bool:
    """Whether a source gives the rows that it gave the state's run. Of a growing one, only what was read is checked."""
    ours, theirs, reading = source.fingerprint, state.fingerprint, _as_read(source, order, state)
    if has_other_values(order, source, state):
        return False
    if ours.content and theirs.content:
        if ours.content != theirs.content or (ours.shape == theirs.shape and not state.selection):
            return ours.content == theirs.content
        # The same documents from files of other sizes come in the same order if one window holds them all.
        if ours.shape != theirs.shape and not (cursor.window and cursor.window.whole):
            return False
    elif (ours.shape, ours.plan) != (theirs.shape, theirs.plan):
        return False
    elif source.version != state.version and (old := earlier_source(order, source, state)) and old.found:
        edited = edited_tasks(reading.passes.before(cursor.place), old, source, state.selection.columns)
        if next(edited, None) is not None:
            return False
    return not cursor.window or reading.open(cursor.place).counted.checksum == cursor.window.checksum


def _as_read(source: Source, order: Order, state: SourceState) -> Reading:
    """A source as a state's run read it. It is the order's own reading, with its open windows, if that is the same."""
    own = order.readings.get(source.name)
    how = state.sizes, state.key, state.epoch, state.progress
    if (
        own
        and own.source is source
        and is_read_alike(own, state)
        and how == (own.sizes, own.key, own.epoch, own.progress)
    ):
        return own
    settings, sampled = RowSettings(**state.settings), bool(own and own.sampled)
    reading = Reading(source, order.split, settings, state.sizes, state.epoch, state.progress, sampled)
    reading.key, reading.selection = state.key, state.selection
    reading.earlier = order.earlier_for(reading)
    return reading


def earlier_source(order: Order, source: Source, state: SourceState) -> EarlierSource | None:
    with suppress(Gone):
        return EarlierSource(order.data, source, state)
    return None
