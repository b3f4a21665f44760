"""What a state of release 1 or 2 holds."""

from collections.abc import Mapping
from typing import Any

import msgspec

from prebake.errors import UsageError
from prebake.identity import key_of
from prebake.loading.state import ORDER_VERSION, Count, contradiction, damaged, other_version
from prebake.order.reading import Weights
from prebake.recipe.schema import Positive, RowSettings


class Stint(msgspec.Struct, frozen=True):
    """One packing of what was left of a portion, and how many of its rows were read."""

    settings: dict[str, Any]
    window: int | None = None
    taken: int = 0


class Portion(msgspec.Struct, frozen=True):
    """Documents that a pass had yet to read at a change. They were packed again at each change of row settings."""

    data: str  # the fingerprint of the source that holds them
    stints: tuple[Stint, ...]
    added_to: str | None = None  # the fingerprint of an earlier source, whose documents are left out of this


class Cursor(msgspec.Struct, frozen=True):
    """Where a source stood at a change. `place` counts rows, so that pass `epoch` ends at `(epoch + 1) * rows`."""

    data: str
    place: int
    epoch: int = 0
    settings: dict[str, Any] = {}
    window: int | None = None
    rest: tuple[Portion, ...] = ()  # what that pass had yet to read, if that was packed again
    strand: tuple[int, float] | None = None  # in a stream: the number that keyed its shuffles, and its share


class Start(msgspec.Struct, frozen=True):
    row: Count = 0
    tokens: Count = 0
    cursors: dict[str, Cursor] = {}


class Change(msgspec.Struct, frozen=True):
    step: Count = 0
    row: Count = 0


class State(msgspec.Struct, frozen=True):
    step: Count
    global_batch_size: Positive
    order: dict[str, Any]
    rows: Count = 0
    ledger: Any = None  # of a stream
    sources: list[tuple[str, str]] | None = None  # of a stream with several
    changes: tuple[Change, ...] = ()
    start: Start = Start()

    @property
    def weights(self) -> Weights:
        return parsed(self.order.get("weights"), Weights)  # type: ignore[no-any-return]

    @property
    def settings(self) -> RowSettings:
        """The row settings, with the stages that had begun."""
        known = {name: self.order[name] for name in RowSettings.__struct_fields__ if name in self.order}
        return parsed(known, RowSettings)  # type: ignore[no-any-return]

    @property
    def steps_from(self) -> tuple[int, int]:
        last = self.changes[-1] if self.changes else Change()
        return last.step, last.row


def parsed(value: Any, schema: Any) -> Any:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise damaged(str(error)) from None


def read_old_state(saved: Mapping[str, Any]) -> State:
    if (version := saved["order"].get("order_version")) != 1:
        raise damaged("its ledger is missing") if version == ORDER_VERSION else other_version(version)
    if "weights" not in saved["order"]:
        raise UsageError(
            "This state of an earlier release lacks its weights.\nLoad it whole, with the mix that it had."
        )
    state: State = parsed(dict(saved), State)
    (step, first), size = state.steps_from, state.global_batch_size
    stop = first + (state.step - step) * size
    rows = saved.get("rows", stop)
    position = saved.get("position", rows)  # the Trainer's states of release 1 round `rows` up to whole steps
    if not max(stop - size + 1, first) <= position <= rows <= stop:
        raise contradiction(f"{state.step:,} steps of {size:,} rows end at row {stop:,}, but it is at row {position:,}")
    checksum = key_of([saved.get(key) for key in ("global_batch_size", "order", "start", "changes")])[:16]
    if saved.get("checksum") != (checksum if "changes" in saved or "start" in saved else None):
        raise contradiction("its record of the run's changes does not match its checksum")
    return msgspec.structs.replace(state, rows=position)
