"""What becomes of a prepared dataset's order when a state is loaded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Protocol, Self, TypeVar

from msgspec.structs import replace

from prebake import files
from prebake.loading.changes.cursors import Reached, carried_over, data_of, moved_on
from prebake.loading.changes.earlier import Earlier, Fingerprints
from prebake.loading.changes.saved import Cursor, Start, State, Weights, weighted_names
from prebake.loading.layout import Layout
from prebake.recipe.schema import RowSettings, Stage
from prebake.store.folder import Folder
from prebake.store.manifest import SourceEntry, TokenizerEntry, version_of


class Changeable(Protocol):
    """What resuming needs of a `PreparedOrder`, where these are explained."""

    folder: Folder
    tokenizer: TokenizerEntry
    sources: Sequence[SourceEntry]
    layouts: list[Layout]
    weights: Weights
    settings: RowSettings
    start: Start
    fingerprints: Fingerprints

    def rebuilt(
        self,
        sources: Sequence[SourceEntry],
        weights: Weights,
        settings: RowSettings,
        start: Start,
        former: Mapping[str, SourceEntry] = ...,
    ) -> Self: ...
    def fresh_cursor(self, source: int) -> Cursor: ...
    def reached(self, position: int) -> dict[str, Reached]: ...
    def tokens_before(self, position: int) -> int: ...


Order = TypeVar("Order", bound=Changeable)


class PreparedResuming(Generic[Order]):
    """`rows.order.Resuming` says what each method is for."""

    def __init__(self, order: Order, state: State) -> None:
        self._order, self._state = order, state
        self._earlier = Earlier(order.folder, order.tokenizer, order.sources, order.fingerprints)

    def has_same_data(self) -> bool:
        names = weighted_names(self._order.weights, self._state.settings.stages)
        sources = [source for source in self._order.sources if names is None or source.name in names]
        return self._order.fingerprints.match(sources, self._state.order.get("data"))

    def data_changes(self) -> Iterator[str]:
        found, fingerprint = self._earlier.data(self._state), self._order.fingerprints.of
        self._earlier.check_tokenizer(found)
        old, new = ({source.name: source for source in some} for some in (found.sources, self._order.sources))
        yield from (f'source "{name}" is no longer read' for name in old if name not in new)
        for name, source in new.items():
            if name not in old:
                yield f'source "{name}" is added'
            elif fingerprint([source]) != fingerprint([old[name]]):
                yield self._earlier.growth(found, old[name], source)
        if [name for name in old if name in new] != [name for name in new if name in old]:
            yield "the sources are listed in another order"

    def way_back(self) -> str | None:
        version, folder = self._earlier.version_for(self._state), files.display(self._order.folder.url)
        return version and f"read prebake.open({folder!r}, version={version!r}) with the settings of the state"

    def continued(self, weights: Weights, stages: tuple[Stage, ...]) -> Order:
        order = self._order
        if (weights, stages, self._state.start) == (order.weights, order.settings.stages, order.start):
            return order
        return self._begun(
            order.rebuilt(order.sources, weights, replace(order.settings, stages=stages), Start()), self._state.start
        )

    def changed(self) -> Order:
        order, state = self._order, self._state
        before = order.rebuilt(self._earlier.data(state).sources, state.weights, state.settings, state.start)
        reached = before.reached(state.rows)
        moved = dict(zip(reached, moved_on(list(reached.values()), bool(state.weights)), strict=True))
        cursors = state.start.cursors | moved
        if not order.weights:  # a source that joins does so in the epoch that is under way
            epoch = min((cursor.epoch for cursor in moved.values()), default=0)
            for number, layout in enumerate(order.layouts):
                if layout.rows and layout.source.name not in cursors:
                    joining = replace(order.fresh_cursor(number), place=epoch * layout.rows, epoch=epoch)
                    cursors[layout.source.name] = joining
        return self._begun(order, Start(state.rows, before.tokens_before(state.rows), cursors))

    def standing(self, order: Order) -> Iterator[str]:
        for name, (cursor, rows, place) in order.reached(self._state.rows).items():
            done = Reached(cursor, rows, place).passes_done
            line = f'"{name}" is in pass {done + 1:,}, with {(done + 1) * rows - place:,} rows of it to go'
            portions = cursor.rest if done == cursor.epoch else ()
            holders = (self._earlier.source(name, data).manifest for data in data_of(name, portions, self._earlier))
            if versions := ", ".join(sorted({version_of(manifest) for manifest in holders if manifest})):
                line += f"; until then, keep version {versions} from prebake clean"
            yield line

    def _begun(self, order: Order, start: Start) -> Order:
        """`order` from this start on, with the cursors of its sources carried over to them as they are now."""
        cursors = dict(start.cursors)
        former: dict[str, SourceEntry] = {}
        for number, (source, layout) in enumerate(zip(order.sources, order.layouts, strict=True)):
            if layout.rows and (cursor := cursors.get(source.name)):
                cursor = carried_over(cursor, order.fresh_cursor(number), source, layout, self._earlier)
                cursors[source.name] = cursor
                former |= data_of(source.name, cursor.rest, self._earlier)
        return order.rebuilt(order.sources, order.weights, order.settings, replace(start, cursors=cursors), former)
