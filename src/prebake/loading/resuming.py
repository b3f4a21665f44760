"""Go on from a saved state. Any difference from the saved run is a change, which must be allowed."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from prebake import files
from prebake.errors import UsageError, first_few, printable
from prebake.loading.carrying import (
    NO_TASK,
    EarlierSource,
    matching,
    same_tasks,
)
from prebake.loading.changing import after_changes, earlier_source, has_other_values, has_same_data, is_read_alike
from prebake.loading.choosing import choose
from prebake.loading.exclusions import Exclusions, changed_line_error
from prebake.loading.order import Order
from prebake.loading.sources import Data, Gone, Source
from prebake.loading.state import (
    Position,
    Setup,
    read_state,
    reading_settings,
    sources_read,
    vocabulary,
)
from prebake.order.mixing import NEVER, Cursor, Mark
from prebake.order.reading import Weights
from prebake.order.windows import Piece
from prebake.recipe.schema import RowSettings

Allowed = bool | Literal["reread"]
UNPLANNED_STAGE = "a stage that was not planned would have begun by now"
_CHOOSING = ("where", "by", "repeat")
_NAMED_TASKS = 64  # whose files are looked up for a message


class Resumed(NamedTuple):
    order: Order
    position: Position
    report: str  # what has changed and where each source stands; empty if nothing has


def resume(order: Order, saved: Mapping[str, Any], global_batch_size: int, allow_changes: Allowed) -> Resumed:
    """The run that goes on from a saved state. Without `allow_changes`, its rows must be those of the saved run."""
    if not (isinstance(saved, Mapping) and "step" in saved and isinstance(saved.get("order"), Mapping)):
        raise UsageError("This is not a state of prebake's. Pass what state_dict() returned, whole.")
    if allow_changes not in (True, False, "reread"):
        raise UsageError(f'allow_changes cannot be {allow_changes!r}. Give True, False or "reread".')
    setup, position = read_state(saved) if isinstance(saved.get("ledger"), str) else (None, None)
    if setup:
        check_split(order, setup.split)
        _check_vocabulary(order, setup)
    if not (setup and position) or setup.former:
        from prebake.migrations.states import migrated

        resumed, position, changes = migrated(order, saved, setup, position, allow_changes)
    else:
        resumed, changes = _resumed(order, setup, position.mark, allow_changes)
    row = position.mark.row
    if position.global_batch_size != global_batch_size:
        changes.append(was("global_batch_size", position.global_batch_size, global_batch_size))
    if changes and not allow_changes:
        raise needs_allowing(changes, order)

    again = position.again
    if again and (resumed.quick_length or 0) > sum(again):
        again = None  # the rows have been given more epochs
    resumed = resumed.resized(sum(again)) if again else resumed
    position = replace(position, steps_from=(position.step, row) if changes else position.steps_from, again=again)
    if resumed.ends_before(row):
        length = resumed.quick_length
        count = f"there are only {length:,}" if length and length < row else "the rows end before it"
        raise UsageError(f"Cannot resume: the state is at row {row:,}, and {count}.\nRaise epochs or num_rows.")
    return Resumed(resumed, position, _report(resumed, position.step, row, changes) if changes else "")


def _report(order: Order, step: int, row: int, changes: list[str]) -> str:
    epochs = {name: cursor.within_pass().place.epoch for name, cursor in order.marks[-1].cursors.items()}
    passes = [f'"{name}" is in pass {epochs[name] + 1:,}' for name in order.readings if name in epochs]
    return printable("\n  ".join([f"The run changes at step {step:,}, row {row:,}:", *changes, *passes]))


def saved_order(data: Data, saved: Mapping[str, Any]) -> Order:
    """The order that a state's run was given, without an end."""
    weights: Weights
    if isinstance(saved.get("ledger"), str):
        setup, _ = read_state(saved)
        settings = replace(setup.settings, stages=setup.settings.stages + setup.later_stages)
        split, weights, names = setup.split, setup.weights, set(setup.read)
    else:
        from prebake.migrations.states import described

        split, settings, weights, names = described(data, saved)
    names.update(name for stage in settings.stages for name, weight in stage.weights.items() if weight)
    every = choose(data, replace(settings, stages=()), weights if settings.by else None).sources
    sources = [source for source in every if source.name in names]
    return Order(data, sources or every, weights, split, replace(settings, num_rows=NEVER - 1))


def as_saved(order: Order, settings: RowSettings, weights: Weights) -> tuple[Order, list[str]]:
    """The order with what it leaves open taken from a state, and each setting in which the two still differ."""
    present = replace(order.settings, shuffle_window=order.chosen_window or settings.shuffle_window)
    present = replace(present, overlong=settings.overlong) if present.overlong == "auto" else present
    before, now = reading_settings(settings), reading_settings(present)
    changes = [was(key, before[key], now[key]) for key in before if before[key] != now[key]]
    changes += [
        was(k, getattr(settings, k), getattr(present, k))
        for k in _CHOOSING
        if getattr(settings, k) != getattr(present, k)
    ]
    if (before_out := set(settings.exclude)) != (now_out := set(present.exclude)):
        changes.append(
            f"exclude has gained {len(now_out - before_out):,} entries and lost {len(before_out - now_out):,}"
        )
    own = order.weights
    # The saved numbers stay in force: weights that are equal in proportion can still be rounded differently.
    if _same_mix(weights, own, len(order.readings)):
        if not weights or any(map(weights.get, order.readings)):  # or else one lone source has taken another's place
            own = weights and {**dict.fromkeys(own or (), 0.0), **weights}
    else:
        changes.append(f"the weights were {_listed(weights)} and are now {_listed(own)}")
    stages = list(present.stages)
    for number, old in enumerate(settings.stages):
        new = stages[number] if number < len(stages) else None
        if not (new and replace(new, weights=old.weights) == old and _same_mix(old.weights, new.weights, 0)):
            changes.append(f"stage {number + 1} had begun, and is {'not the same' if new else 'gone'}")
            break
        stages[number] = replace(new, weights={**dict.fromkeys(new.weights, 0.0), **old.weights})
    present = replace(present, stages=tuple(stages))
    resumed = Order(order.data, order.sources, own, order.split, present, order.small_start)
    resumed.unconfirmed -= before_out  # their records may have been deleted since
    return resumed, changes


def other_sources(before: list[str], now: list[str]) -> list[str]:
    changes = [f'source "{name}" is no longer read' for name in before if name not in now]
    changes += [f'source "{name}" is added' for name in now if name not in before]
    if [name for name in before if name in now] != [name for name in now if name in before]:
        changes.append("the sources are listed in another order")
    return changes


def check_split(order: Order, split: Any) -> None:
    if split != order.split:
        raise UsageError(
            f"Cannot resume: {was('split', split, order.split)}.\nThese are other rows altogether. Use those that the "
            "state was saved with, or start anew without the state."
        )


def was(key: str, former: Any, present: Any) -> str:
    return f"{key} was {former!r} and is now {present!r}"


def needs_allowing(changes: list[str], order: Order, versions: Collection[str] = ()) -> UsageError:
    """`versions` are earlier ones of the order's folder that have the data of the state."""
    way_back = "use the data and the settings that the state was saved with"
    if versions:
        opened = f"prebake.open({files.display(order.folder.url)!r}, version={min(versions)!r})"
        way_back = f"read {opened} with the settings of the state"
    way_on = "To go on with these changes, and repeat or lose no token, pass allow_changes=True."
    return UsageError(printable(f"Cannot resume: {'; '.join(changes)}.\nTo go on as before, {way_back}. {way_on}"))


def _resumed(given: Order, setup: Setup, mark: Mark, allowed: Allowed) -> tuple[Order, list[str]]:
    """The order that goes on from a mark, and what has changed."""
    order, changes = as_saved(given, setup.settings, setup.weights)
    names = _names(order, setup)
    states = {names[name]: state for name, state in setup.sources.items()}
    # What was read earlier holds for the columns of the version that the run last read.
    versions = {setup.sources[name].fingerprint: setup.sources[name].version for name in setup.read}
    earlier = {
        names.get(base, base): [replace(state, version=versions.get(state.fingerprint, state.version)) for state in own]
        for base, own in setup.earlier.items()
    }
    start, mark = (replace(m, cursors={names[n]: c for n, c in m.cursors.items()}) for m in (setup.start, mark))
    unchanged = order.resumed(states, [start, mark] if mark.row > start.row else [start], earlier)
    unchanged.small_start = setup.small_start

    changes += other_sources([names[name] for name in setup.read], sources_read(order, len(setup.settings.stages)))
    if not changes and mark.stage is not None and _has_unplanned_stage(order, mark):
        changes.append(UNPLANNED_STAGE)
    sources = {name: reading.source for name, reading in order.readings.items() if name in states}
    # A source that was left out for a while may have been saved with other settings than the rest of the run.
    repacked = {name for name in sources if not is_read_alike(order.readings[name], states[name])}
    alike = {name for name, source in sources.items() if source.fingerprint.shape == states[name].fingerprint.shape}
    unchanged.expect({name: c.place for name, c in mark.cursors.items() if name in alike and name not in repacked})
    edited = {
        name: earlier_source(order, source, states[name])
        for name, source in sources.items()
        if not has_same_data(unchanged, source, states[name], mark.cursors.get(name, Cursor()))
        or any(has_other_values(order, source, state) for state in earlier.get(source.base, ()))
    }
    changes += [_difference(old, sources[name]) for name, old in edited.items()]
    if repacked and not changes:
        changes.append(f'source "{min(repacked)}" was last read with other settings')
    if not changes:
        return unchanged, []
    for name in edited:
        _refuse_changed_lines(
            edited[name], sources[name], {*states[name].selection.exclude} & {*order.settings.exclude}
        )
    if not allowed:
        kept = [old.found.version for old in edited.values() if old and old.found and old.found.totals]
        raise needs_allowing(changes, order, kept)

    return after_changes(order, unchanged, mark, edited, allowed == "reread"), changes


def _refuse_changed_lines(old: EarlierSource | None, new: Source, entries: Collection[str]) -> None:
    """Refuse entries of `exclude` that name lines of a file which is not as it was when they were first used."""
    if not (exclusions := Exclusions(list(entries))).lines:
        return
    named = list(exclusions.lines)  # without the earlier version, any file may have changed
    with suppress(Gone):
        if old:
            lost = np.union1d(np.flatnonzero(same_tasks(old, new) == NO_TASK), np.flatnonzero(old.by_key == NO_TASK))
            named = list(_files(old, lost))
    if doubtful := [entry for url in named for entry in exclusions.lines_in(url)]:
        raise changed_line_error(min(doubtful))


def _names(order: Order, setup: Setup) -> dict[str, str]:
    """The present name of each saved source. A lone unnamed one is renamed when a second joins it."""
    names = {name: name for name in setup.sources}
    present = {source.name for source in order.data.sources}
    unknown = [
        reading.source for name, reading in order.readings.items() if name not in names and not reading.source.by
    ]
    for name in (name for name in setup.read if name not in present and not setup.sources[name].selection.by):
        state = setup.sources[name]
        same = [source for source in unknown if source.fingerprint.plan == state.fingerprint.plan]
        for source in same or unknown:
            with suppress(Gone):
                if same or (same_tasks(EarlierSource(order.data, source, state), source) != NO_TASK).any():
                    names[name] = source.name
                    unknown.remove(source)
                    break
    return names


def _difference(old: EarlierSource | None, new: Source) -> str:
    """How a source has changed, with the files concerned as far as they can be told without building anything."""
    told = f'the data is not the same: source "{new.name}"'
    if not (old and old.found and old.found.totals and new.totals):
        return f"{told} has other files, documents, settings or test sets"
    lost = np.flatnonzero(same_tasks(old, new) == NO_TASK)
    fresh = np.flatnonzero(matching(new.column("contents"), old.column("contents")) == NO_TASK)
    before, after = set(_files(old.found, lost[:_NAMED_TASKS])), set(_files(new, fresh[:_NAMED_TASKS]))
    kinds = {"has gained": after - before, "has lost": before - after}
    said = [f"{words} {_some(named)}" for words, named in kinds.items() if named]
    return f"{told} {' and '.join(said) or f'has other documents in {_some(after)}'}"


def _files(source: Source, tasks: Any) -> Iterator[str]:
    for units in source.units(list(map(Piece, tasks.tolist()))):
        yield from (place.url for unit in units if unit for place in unit.origins.sections())


def _some(urls: set[str]) -> str:
    return first_few(sorted(url.rpartition("/")[2] for url in urls)) or "its files"


def _has_unplanned_stage(order: Order, mark: Mark) -> bool:
    """Whether a stage after the mark's own begins before its row."""
    tokens = sum(cursor.tokens for cursor in mark.cursors.values())
    # A stage by tokens may begin up to one row late.
    row = max((c.window.tokens // c.window.rows + 1 for c in mark.cursors.values() if c.window), default=0)
    later = order.settings.stages[mark.stage :]
    return any(mark.row > (stage.from_row or 0) and tokens - row >= (stage.from_tokens or -row) for stage in later)


def _check_vocabulary(order: Order, setup: Setup) -> None:
    saved, entry = setup.vocabulary, order.tokenizer
    if (
        saved.file != entry.files.get("tokenizer.json", "")
        and saved.digest != vocabulary(order.folder.url, entry, saved.size).digest
    ):
        raise other_vocabulary(saved.name, entry.name)


def other_vocabulary(former: str, present: str) -> UsageError:
    named = f" (it was {former} and is now {present})" * (former != present)
    return UsageError(
        printable(
            f"Cannot resume: the tokenizer is another{named}, so its ids mean other text.\n"
            "Use the tokenizer that the state was saved with, or start anew without the state."
        )
    )


def _same_mix(former: Weights, present: Weights, sources: int) -> bool:
    """Whether weights are equal in proportion. One source alone is the same with a weight and without."""
    old, new = ({name: weight for name, weight in (mix or {}).items() if weight} for mix in (former, present))
    if not (old and new):
        return not (old or new) or (len(old) + len(new) == 1 and sources == 1)
    ratio = max(new.values()) / max(old.values())
    return old.keys() == new.keys() and all(math.isclose(old[name] * ratio, new[name], rel_tol=1e-12) for name in old)


def _listed(weights: Weights) -> str:
    return ", ".join(f"{name} {weight:.12g}" for name, weight in weights.items()) if weights else "none"
