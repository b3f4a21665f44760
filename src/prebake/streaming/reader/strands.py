"""Which strands a stream has through its stages and changes, and how they are mixed.

A strand's number keys its shuffles and its share sizes its pools, so both stay as they were when it was first read.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from prebake.builder.order import named_strands
from prebake.loading.changes.saved import Cursor, Weights
from prebake.order.mixing import Mixer, weights_in_rows
from prebake.order.schedule import Mix
from prebake.recipe.schema import Stage
from prebake.streaming.protocol.pools import PoolEntry


class Strands:
    """The strands of the `trained` sources. Those with `cursors` come first, also if they are no longer read."""

    def __init__(
        self, trained: Sequence[str], weights: Weights, stages: Sequence[Stage], cursors: Mapping[str, Cursor]
    ) -> None:
        self._trained, self._mixes = trained, [weights, *(stage.weights for stage in stages)]
        kept = sorted((cursor.strand, name) for name, cursor in cursors.items() if cursor.strand)
        strands: list[tuple[tuple[str, ...], float]] = [((name,), share) for (_, share), name in kept]
        strands += [(names, share) for names, share in named_strands(trained, self._mixes) if names[0] not in cursors]
        self.names = [names for names, _ in strands]
        self.window_shares = [share for _, share in strands]
        self.places = [cursors[names[0]].place if names[0] in cursors else 0 for names in self.names]

    def shares(self, stage: int) -> list[float]:
        """Each strand's share of the tokens or documents of a stage."""
        weights = self._mixes[stage] or {self._trained[0]: 1.0}
        own = {name: weights.get(name, 0.0) for name in self._trained}
        total = sum(own.values())
        return [own.get(names[0], 0.0) / total for names in self.names]

    def weighted_in(self, stages: Sequence[int]) -> list[int]:
        """The strands that any of these stages reads."""
        return sorted({strand for stage in stages for strand, share in enumerate(self.shares(stage)) if share})

    def mix(self, stage: int, pools: Sequence[Sequence[PoolEntry]], mix_by: str) -> Mix:
        """The first of each strand's `pools` that has rows turns shares of tokens or documents into shares of rows."""
        shares = self.shares(stage)
        pairs = zip(shares, pools, strict=True)
        firsts = [next(entry for entry in entries if entry.rows) if share else None for share, entries in pairs]
        amounts = [getattr(first, mix_by) if first else 0 for first in firsts]
        in_rows = weights_in_rows(shares, [first.rows if first else 0 for first in firsts], amounts)
        return Mix(Mixer(in_rows), in_rows, [Fraction(f.tokens, f.rows) if f else Fraction() for f in firsts])
