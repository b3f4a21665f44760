"""A reader's saved place: small JSON that names the order it belongs to, and the changes that the run has taken."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from prebake.errors import UsageError, printable
from prebake.identity import canonical, checksum_of, key_of
from prebake.loading.changes.saved import Change, Refusal, State, Weights, parsed
from prebake.loading.order import Resuming, RowOrder
from prebake.recipe.schema import Stage

_END = ("epochs", "num_rows", "epoch_end")
_PLACE = ("step", "rows", "global_batch_size")


class Run(NamedTuple):
    """An order, and how its rows divide into steps."""

    order: RowOrder
    global_batch_size: int
    changes: tuple[Change, ...] = ()

    def first_row(self, step: int) -> int:
        return _shift(self.changes, self.global_batch_size) + step * self.global_batch_size

    def steps_to(self, row: int) -> int:
        """The steps that the rows before this one take up, of which the last may be short."""
        return -(-(row - self.first_row(0)) // self.global_batch_size)

    def stepping_from(self, row: int) -> "Run":
        """The same rows, with the next step beginning at this one although the step before it was short."""
        return self._replace(changes=(*self.changes, Change(self.steps_to(row), row, ("a short step",))))

    def state(self, row: int) -> dict[str, Any]:
        """The state once the rows before this one have been read."""
        state = {"step": self.steps_to(row), "rows": row, "global_batch_size": self.global_batch_size}
        saved = {**state, "order": self.order.identity(row), **self.order.saved(row)}
        if self.changes:
            saved = msgspec.json.decode(canonical({**saved, "changes": self.changes}))
            saved["checksum"] = _checksum(saved)
        return saved


def enclosed(state: dict[str, Any], order: RowOrder) -> dict[str, Any]:
    """A state whose keys never change in a run, since torch.distributed.checkpoint loads only those of a new one."""
    text = canonical(state).decode()
    plain = {key: state[key] for key in (*_PLACE, "sources") if key in state}
    return {**plain, "order": order.identity(), "ledger": f"{checksum_of(text.encode())}:{text}"}


def disclosed(saved: Any) -> Any:
    """The state that `enclosed` was given. Any other is left as it is."""
    if not isinstance(saved, Mapping):
        raise UsageError("This is not a state of prebake's. Pass what state_dict() returned, whole.")
    if not isinstance(saved.get("ledger"), str):
        return saved
    checksum, _, text = saved["ledger"].partition(":")
    if checksum != checksum_of(text.encode()):
        raise UsageError("The saved state is damaged: it does not match its checksum.\nLoad another checkpoint.")
    return msgspec.json.decode(text) | {key: saved[key] for key in _PLACE if key in saved}


class Resumed(NamedTuple):
    run: Run
    row: int  # the next to be read
    report: str  # what has changed and where each source stands; empty if nothing has


def resume(order: RowOrder, saved: Mapping[str, Any], global_batch_size: int, allow_changes: bool) -> Resumed:
    """The run that goes on from a saved state. Without `allow_changes`, its rows must be those of the saved run."""
    state = _read(saved, order)
    resuming = order.resuming(state)
    try:
        changes = dict(_other_settings(order, state))
        resumed = None if changes else _continued(order, state, resuming)
        if resumed is None:
            if not changes and resuming.has_same_data():
                changes["stages"] = "a stage that was not planned would have begun by now"
            if data := "; ".join(resuming.data_changes()):
                changes["data"] = data
            resumed = resuming.changed() if allow_changes else None
    except Refusal as refusal:
        raise _refused(refusal.cause, refusal.way_out, resuming) from None
    if state.global_batch_size != global_batch_size:
        changes["global_batch_size"] = _was("global_batch_size", state.global_batch_size, global_batch_size)
    if resumed is None or (changes and not allow_changes):
        way_on = "To go on with these changes, and repeat or lose no token, pass allow_changes=True."
        raise _refused("; ".join(changes.values()), way_on, resuming)

    change = (Change(state.step, state.rows, tuple(changes)),) if changes else ()
    run = Run(resumed, global_batch_size, state.changes + change)
    fewest = state.rows if run.changes else run.first_row(state.step - 1) + 1  # the last step may have been cut short
    if resumed.length is not None and resumed.length < fewest:
        raise UsageError(
            f"Cannot resume: the state is at row {state.rows:,}, and there are only {resumed.length:,}.\n"
            "Raise epochs or num_rows."
        )
    if not changes:
        return Resumed(run, state.rows, "")
    lines = [*changes.values(), *resuming.standing(resumed)]
    title = f"The run changes at step {state.step:,}, row {state.rows:,}:"
    return Resumed(run, state.rows, printable("\n  ".join([title, *lines])))


def _read(saved: Mapping[str, Any], order: RowOrder) -> State:
    """Parse a saved state. It is refused if it contradicts itself, or belongs to another kind of order."""
    if not (isinstance(saved, Mapping) and "step" in saved and isinstance(saved.get("order"), Mapping)):
        raise UsageError("This is not a state of prebake's. Pass what state_dict() returned, whole.")
    former, present = saved["order"], order.identity()
    if former.get("order_version") != present["order_version"]:
        raise UsageError(
            f"Cannot resume: the state is for version {former.get('order_version')} of the order of rows, and this "
            f"prebake has version {present['order_version']}.\nResume with the release that saved it."
        )
    if former.get("streamed") != present.get("streamed"):
        kinds = ["a prepared dataset", "a stream or a follower"]
        then, now = reversed(kinds) if former.get("streamed") else kinds
        raise UsageError(
            f"Cannot resume: the state is of {then}, and these are the rows of {now}, which have another order.\n"
            "Open the rows as the run did that saved it, or start anew without the state."
        )
    if other := [key for key in {**present, **former} if key == "split" or key not in _known(order)]:
        causes = [_was(key, former.get(key), present.get(key)) for key in other if former.get(key) != present.get(key)]
        if causes:
            raise UsageError(
                f"Cannot resume: {'; '.join(causes)}.\nThese are other rows altogether. Use those that the state was "
                "saved with, or start anew without the state."
            )

    state: State = parsed(dict(saved), State)
    size, last = state.global_batch_size, state.changes[-1] if state.changes else Change(0, 0, ())
    stop = _shift(state.changes, size) + state.step * size
    rows = saved.get("rows", stop)
    position = saved.get("position", rows)  # the Trainer's states of release 0.1 round `rows` up to whole steps
    cause = ""
    if not max(stop - size + 1, last.row) <= position <= rows <= stop:
        cause = f"{state.step:,} steps of {size:,} rows end at row {stop:,}, but it is at row {position:,}"
    elif saved.get("checksum") != (_checksum(saved) if "changes" in saved or "start" in saved else None):
        cause = "its record of the run's changes does not match its checksum"
    if cause:
        raise UsageError(
            f"Cannot resume: the state contradicts itself: {cause}.\nLoad it as it was saved. For another batch size "
            "pass allow_changes=True, and to pass over steps use loader.skip."
        )
    return replace(state, rows=position)


def _known(order: RowOrder) -> set[str]:
    return {"order_version", "data", "weights", *order.settings.__struct_fields__}


def _checksum(saved: Mapping[str, Any]) -> str:
    return key_of([saved.get(key) for key in ("global_batch_size", "order", "start", "changes")])[:16]


def _shift(changes: tuple[Change, ...], global_batch_size: int) -> int:
    """The row at which step 0 would begin, had all steps been of the present size."""
    return changes[-1].row - changes[-1].step * global_batch_size if changes else 0


def _other_settings(order: RowOrder, state: State) -> Iterator[tuple[str, str]]:
    """Each setting that would have given other rows so far, with the words for it."""
    former, present = asdict(state.settings), asdict(order.settings)
    for key in present:
        if key not in (*_END, "stages") and former[key] != present[key]:
            yield key, _was(key, former[key], present[key])
    if not _same_mix(state.weights, order.weights):
        yield "weights", f"the weights were {_listed(state.weights)} and are now {_listed(order.weights)}"
    for number, old in enumerate(former["stages"]):
        new = present["stages"][number] if number < len(present["stages"]) else None
        if not (new and replace(new, weights=old.weights) == old and _same_mix(old.weights, new.weights)):
            yield "stages", f"stage {number + 1} had begun, and is {'not the same' if new else 'gone'}"
            break


def _continued(order: RowOrder, state: State, resuming: Resuming) -> RowOrder | None:
    """The saved run's order, if this is the same up to the state's row. All settings are known to agree."""
    if not resuming.has_same_data():
        return None
    # The saved numbers stay in force: weights that are equal in proportion can still be rounded differently.
    begun: tuple[Stage, ...] = state.settings.stages
    weights = state.weights if state.weights and order.weights else order.weights
    continued = resuming.continued(weights, begun + order.settings.stages[len(begun) :])
    return continued if len(continued.identity(state.rows).get("stages", ())) == len(begun) else None


def _same_mix(former: Weights, present: Weights) -> bool:
    """Whether weights are equal in proportion. One source alone is the same with a weight and without."""
    old, new = ({name: weight for name, weight in (mix or {}).items() if weight} for mix in (former, present))
    if not (old and new):
        return len(old) + len(new) <= 1
    ratio = max(new.values()) / max(old.values())
    return old.keys() == new.keys() and all(math.isclose(old[name] * ratio, new[name], rel_tol=1e-12) for name in old)


def _listed(weights: Weights) -> str:
    return ", ".join(f"{name} {weight:.12g}" for name, weight in weights.items()) if weights else "none"


def _was(key: str, former: Any, present: Any) -> str:
    return f"{key} was {former!r} and is now {present!r}"


def _refused(cause: str, way_on: str, resuming: Resuming) -> UsageError:
    way_back = resuming.way_back() or "use the data and the settings that the state was saved with"
    return UsageError(printable(f"Cannot resume: {cause}.\nTo go on as before, {way_back}. {way_on}".rstrip()))
