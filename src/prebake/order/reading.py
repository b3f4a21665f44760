"""The sizes by which a run divides each of its sources into windows."""

from collections.abc import Mapping, Sequence

from prebake.order.windows import DEFAULT_WINDOW, FIRST_WINDOW_UNITS, VALIDATION_WINDOW_UNITS, Sizes, block_size

Weights = Mapping[str, float] | None


def shares_of(stored: Mapping[str, int], mixes: Sequence[Weights]) -> dict[str, float]:
    """Each source's share of the reading: by the first mix that has it, or by its `stored` bytes without weights."""
    shares: dict[str, float] = {}
    for weights in mixes:
        amounts = {name: weights.get(name, 0) if weights else max(size, 1) for name, size in stored.items()}
        total = sum(amounts.values())
        shares |= {name: amount / total for name, amount in amounts.items() if amount and name not in shares}
    return shares


def train_sizes(
    unit: int, seq_len: int, window: int | None, share: float, stored: int, small_start: bool, packing: str
) -> Sizes:
    """The sources share the `window`, unless it covers all their `stored` bytes."""
    whole = window or DEFAULT_WINDOW
    own = whole if stored <= whole else max(1, int(whole * share))
    first = max(unit, int(FIRST_WINDOW_UNITS * unit * share)) if small_start else own
    return Sizes(unit, block_size(seq_len, window, packing), own, first)


def validation_sizes(unit: int) -> Sizes:
    """A validation window is packed as a whole, since each task holds few of its documents."""
    return Sizes(unit, unit, VALIDATION_WINDOW_UNITS * unit, VALIDATION_WINDOW_UNITS * unit)
