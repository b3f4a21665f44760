"""What the readers of rows need of an order. There are two orders: that of a prepared dataset, and that of a stream.

for layout, indices, rows in order.locate(positions):
    ...  # positions[indices] hold these rows of that layout
"""

from collections.abc import Iterable
from typing import Any, Protocol

from prebake.errors import MissingFile
from prebake.loading.changes.saved import State, Weights
from prebake.loading.layout import Layout
from prebake.order.arrays import Ints
from prebake.recipe.schema import JUDGED_KINDS, RowSettings, Split, Stage
from prebake.store.folder import Folder
from prebake.store.manifest import TokenizerEntry


class Locator(Protocol):
    """Says which stored row stands at each position. A loader calls it from its own thread, too."""

    settings: RowSettings
    split: Split
    tokenizer: TokenizerEntry
    folder: Folder
    kinds: list[str]  # of its sources
    sequential: bool  # a stream: reading far ahead builds all that lies between

    def available(self, stop: int) -> int:
        """`stop`, or the number of rows if that is less. May wait on a stream."""

    def locate(self, positions: Ints) -> list[tuple[Layout, Ints, Ints]]:
        """For each layout involved, indices into `positions` and the rows of that layout which stand there."""

    def recover(self, error: MissingFile) -> None:
        """A read hit a missing file. Raise the error, or return to have the rows located anew."""


class Resumable(Protocol):
    """What a saved state holds of an order."""

    weights: Weights

    @property
    def length(self) -> int | None:
        """The number of rows, or None for a stream without `num_rows`."""

    def identity(self, position: int = 0) -> dict[str, Any]:
        """The JSON that decides the rows before this position. Stages that lie wholly ahead are no part of it."""

    def saved(self, position: int) -> dict[str, Any]:
        """The other fields of a state, which make resuming at this position a seek."""

    def resuming(self, state: State) -> "Resuming":
        """Compare this order with the one that a state was saved on."""


class Resuming(Protocol):
    """An order beside a saved state. A method raises `Refusal` where no way on is left."""

    def has_same_data(self) -> bool:
        """Whether the sources that the state's run has read are unchanged, given that the weights are."""

    def data_changes(self) -> Iterable[str]:
        """Each difference in the sources and their files, in words."""

    def way_back(self) -> str | None:
        """Where the state's own data can be read, as advice, if there is more to say than to restore it."""

    def continued(self, weights: Weights, stages: tuple[Stage, ...]) -> "RowOrder":
        """The state's own order, with these weights and stages, which agree with it so far."""

    def changed(self) -> "RowOrder":
        """The new order from the state's row on, with each source taken up where it was."""

    def standing(self, order: Any) -> Iterable[str]:
        """Where each source stands at the state's row, in an order that one of the two methods above returned."""


class RowOrder(Locator, Resumable, Protocol):
    """The whole of an order, as `Rows` and the trainers' adapters use it."""

    def resized(self, num_rows: int | None) -> "RowOrder":
        """The same order with another end, for a reader of its own."""

    def with_settings(self, **settings: Any) -> "RowOrder":
        """The order of the same sources and weights, with these row settings."""

    @property
    def holds_out(self) -> bool:
        """Whether the sources have validation rows. Asking builds nothing."""

    def held_out(self) -> "RowOrder":
        """The validation rows of the same sources, packed alike."""

    def warnings(self) -> list[str]:
        """The warnings of `info`, as far as they are known without building anything."""

    def info(self, global_batch_size: int | None = None) -> dict[str, Any]:
        """The counts of these rows, as `info.describe` gives them."""


def judged_kind(order: Locator) -> str | None:
    """The kind "preference" if each row is a pair, "feedback" if it is a labelled reply, and else None."""
    return next((kind for kind in order.kinds if kind in JUDGED_KINDS), None)
