"""What a saved state holds. The fields that release 0.1 did not have are absent until a run needs them."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from prebake.errors import UsageError
from prebake.recipe.schema import Positive, RowSettings, Stage

Count = Annotated[int, msgspec.Meta(ge=0)]
Weights = Mapping[str, float] | None

_MIXING = ("mix_by", "stages", "epochs", "num_rows", "epoch_end")


def reading_settings(settings: RowSettings) -> dict[str, Any]:
    """The settings that decide one source's sequence of rows, without those at their defaults."""
    return {name: value for name, value in settings.not_default().items() if name not in _MIXING}


class Stint(msgspec.Struct, frozen=True, omit_defaults=True):
    """One way in which a portion was packed and shuffled, and how many of those rows were taken."""

    settings: dict[str, Any]  # as `reading_settings` gives them
    window: int | None = None
    taken: int = 0


class Portion(msgspec.Struct, frozen=True, omit_defaults=True):
    """Documents of a source that are read in the rest of a pass. Each stint packs what those before it left."""

    data: str  # the fingerprint of the source that holds them
    stints: tuple[Stint, ...]
    added_to: str | None = None  # the fingerprint of an earlier source, whose documents are left out of this


class Cursor(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where a source stood at a change.

    Pass `epoch` ends at place `(epoch + 1) * rows`, where `rows` is the source's count under `data` and `settings`.
    A `rest` takes the places just before that end. It may have more rows than a pass, so `place` may be negative.
    """

    data: str
    place: int
    epoch: int = 0
    settings: dict[str, Any] = {}
    window: int | None = None  # fixed, since a shuffle depends on it and the weights that gave it may change
    rest: tuple[Portion, ...] = ()
    strand: tuple[int, float] | None = None  # in a stream: its number and its share, on which the pools depend


class Start(msgspec.Struct, frozen=True):
    """Where an order begins. It keeps the cursors of sources that are no longer read, in case they come back."""

    row: Count = 0
    tokens: Count = 0
    cursors: dict[str, Cursor] = {}


class Change(msgspec.Struct, frozen=True):
    """A resume that changed the run. From it on, step `step` begins at row `row`."""

    step: Count
    row: Count
    what: tuple[str, ...]


class State(msgspec.Struct, frozen=True):
    """A state, as read back. The layout is that of the JSON."""

    step: Count
    global_batch_size: Positive
    order: dict[str, Any]  # as `identity.order_identity` gives it
    rows: Count = 0
    ledger: Any = None
    sources: list[tuple[str, str]] | None = None  # of a stream with several: each name and fingerprint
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


def weighted_names(weights: Weights, stages: tuple[Stage, ...]) -> set[str] | None:
    """The sources that have a weight above 0 at some time, or None for all, if the run begins without weights."""
    if not weights:
        return None
    return {name for mix in (weights, *(stage.weights for stage in stages)) for name, weight in mix.items() if weight}


def parsed(value: Any, schema: Any) -> Any:
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise UsageError(f"The saved state is damaged: {error}.\nLoad another checkpoint.") from None


class Refusal(Exception):
    """A change that a run cannot take. `cause` starts in lower case and `way_out` is whole sentences."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(cause, way_out)
        self.cause, self.way_out = cause, way_out
