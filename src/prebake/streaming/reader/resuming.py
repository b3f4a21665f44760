"""What becomes of a stream's order when a state is loaded. It can take other weights and other sources."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Generic, Protocol, Self, TypeVar

from prebake.builder.order import trained_sources
from prebake.loading.changes.saved import (
    Cursor,
    Refusal,
    Start,
    State,
    Weights,
    parsed,
    reading_settings,
    weighted_names,
)
from prebake.order.schedule import Schedule
from prebake.recipe.schema import RowSettings, Stage
from prebake.streaming.protocol.pools import PoolEntry
from prebake.streaming.reader.strands import Strands
from prebake.streaming.reader.supply import PoolSupply

_PREPARED_CAN = "A run that starts on a prepared dataset can take this change, but a stream's state does not fit one."


class Changeable(Protocol):
    """What resuming needs of a `StreamOrder`, where these are explained."""

    weights: Weights
    settings: RowSettings

    def rebuilt(self, weights: Weights, stages: tuple[Stage, ...], start: Start) -> Self: ...
    def restore(self, ledger: Any) -> None: ...
    def reached(self, position: int) -> Iterator[tuple[str, int, int]]: ...


Order = TypeVar("Order", bound=Changeable)


class StreamResuming(Generic[Order]):
    """`rows.order.Resuming` says what each method is for."""

    def __init__(self, order: Order, supply: PoolSupply, state: State) -> None:
        self._order, self._supply, self._state = order, supply, state
        self._present = trained_fingerprints(supply)

    def has_same_data(self) -> bool:
        if self._data == self._supply.fingerprint:
            return bool(self._state.weights) == bool(self._order.weights) or len(self._present) == 1
        old = self._read(self._saved or {}, self._state.weights, self._state.settings.stages)
        new = self._read(self._present, self._order.weights, self._state.settings.stages)
        return list(old.items()) == list(new.items())

    def data_changes(self) -> Iterator[str]:
        order, state = self._order, self._state
        former, present = reading_settings(state.settings), reading_settings(order.settings)
        if keys := [key for key in former | present if former.get(key) != present.get(key)]:
            told = (
                f"{key} was {getattr(state.settings, key)!r} and is now {getattr(order.settings, key)!r}"
                for key in keys
            )
            raise Refusal(
                f"{'; '.join(told)}. A stream cannot take that: it packs and shuffles each pool as it is built, and "
                "keeps no record of which tokens its rows held",
                _PREPARED_CAN,
            )
        if not self._saved:
            raise Refusal(
                "the data is not the same (its files, its tokenizer, its test sets or its sources have changed), and a "
                "stream's order depends on each source's whole list of files",
                "A stream with weights takes new files as a new source. To leave a source out, give it a weight of 0.",
            )
        old = self._read(self._saved, state.weights, state.settings.stages)
        new = self._read(self._present, order.weights, order.settings.stages)
        if (not state.weights and len(old) > 1) or (not order.weights and len(new) > 1):
            raise Refusal(
                "the sources or their weights are not the same. A stream without weights cannot take that, since its "
                "sources share their pools",
                f"{_PREPARED_CAN} A stream whose sources all have weights can take it too.",
            )
        self._check_files(old, new)
        yield from (f'source "{name}" is no longer read' for name in old if name not in new)
        yield from (f'source "{name}" is added' for name in new if name not in old)
        if [name for name in old if name in new] != [name for name in new if name in old]:
            yield "the sources are listed in another order"

    def way_back(self) -> None:
        """A stream keeps no versions."""

    def continued(self, weights: Weights, stages: tuple[Stage, ...]) -> Order:
        return self._begun(weights, stages, self._state.start)

    def changed(self) -> Order:
        state, saved = self._state, self._saved or {}
        strands = Strands(list(saved), state.weights, state.settings.stages, state.start.cursors)
        places, tokens = strands.places, state.start.tokens
        if state.rows > state.start.row:
            pools = parsed(state.ledger, list[list[PoolEntry]])
            if len(pools) != len(strands.names):
                raise Refusal("the state's ledger does not list the strands of its stream")
            schedule = Schedule(
                lambda stage: strands.mix(stage, pools, state.settings.mix_by),
                state.settings.stages,
                places,
                state.start.row,
                tokens,
            )
            places, tokens = schedule.places_at(state.rows), schedule.phase_before(state.rows).tokens_at(state.rows)
        data = saved | {name: cursor.data for name, cursor in state.start.cursors.items()}
        cursors = {
            name: Cursor(data[name], place, strand=(number, share))
            for number, ((name,), share, place) in enumerate(
                zip(strands.names, strands.window_shares, places, strict=True)
            )
        }
        return self._begun(self._order.weights, self._order.settings.stages, Start(state.rows, tokens, cursors))

    def standing(self, order: Order) -> Iterator[str]:
        for name, passes, rows in order.reached(self._state.rows):
            yield f'"{name}" is in pass {passes + 1:,}, of which it has given {rows:,} rows'

    def _begun(self, weights: Weights, stages: tuple[Stage, ...], start: Start) -> Order:
        former = {name: cursor.data for name, cursor in start.cursors.items()}
        if former:
            self._check_files(former, self._read(self._present, weights, stages))
        order = self._order.rebuilt(weights, stages, start)
        order.restore(self._state.ledger)
        return order

    def _check_files(self, old: dict[str, str], new: dict[str, str]) -> None:
        if other := [name for name in new if old.get(name, new[name]) != new[name]]:
            raise Refusal(
                f'the data is not the same: source "{other[0]}" has other files or settings, or the tokenizer or the '
                "test sets are others. A stream cannot take that, since its order depends on all of a source's data",
                "It takes new files as a new source.",
            )
        if not old.items() & self._present.items():
            raise Refusal(
                "the data is not the same: no source is as it was, so the tokenizer or the test sets may be others",
                "Keep one of the earlier sources in the recipe, with a weight of 0.",
            )

    @cached_property
    def _weighted(self) -> dict[int, str]:
        """The names of the recipe's sources to which the state gives a weight, by their numbers."""
        sources = enumerate(self._supply.recipe.sources)
        return {number: source.name for number, source in sources if source.name in (self._state.weights or ())}

    @cached_property
    def _data(self) -> Any:
        """The state's fingerprint, as this release gives it. If the ids have changed too, a pool's checksum tells."""
        supply, data = self._supply, self._state.order.get("data")
        if data == supply.fingerprint or self._state.sources is not None or not isinstance(data, str):
            return data
        return data

    @cached_property
    def _saved(self) -> dict[str, str] | None:
        """The fingerprints of the sources that the saved stream could train on, if they can be told."""
        if self._state.sources is not None:
            return dict(self._state.sources)
        supply, data, names = self._supply, self._data, self._weighted
        if data == supply.fingerprint:
            return self._present
        if alone := {name: fingerprint for name, fingerprint in self._present.items() if fingerprint == data}:
            return alone
        # Release 0.1 saved one fingerprint for all, which can be checked if they are all still in the recipe.
        if names and supply.fingerprint_of(list(names)) == data:
            return {name: self._present[name] for name in names.values() if name in self._present}
        return None

    @staticmethod
    def _read(sources: dict[str, str], weights: Weights, stages: tuple[Stage, ...]) -> dict[str, str]:
        names = weighted_names(weights, stages)
        return {name: fingerprint for name, fingerprint in sources.items() if names is None or name in names}


def trained_fingerprints(supply: PoolSupply) -> dict[str, str]:
    """The fingerprint of each source that has a share to train on, in the recipe's order."""
    return {name: supply.source_fingerprints[number] for name, number in trained_sources(supply.recipe).items()}
