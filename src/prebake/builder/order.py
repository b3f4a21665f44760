"""The order in which `prepare` builds its tasks: that in which a follower needs them, so that it starts early."""

import numpy as np

from prebake.builder.plan import Plan
from prebake.order.arrays import Ints, ranges
from prebake.order.reading import shares_of
from prebake.order.spread import NOBODY, spread, turns_for
from prebake.order.windows import FIRST_WINDOW_UNITS, VALIDATION_WINDOW_UNITS, block_edges, block_size
from prebake.store.index import SPLIT_BITS


def building_order(plan: Plan) -> list[int]:
    """The numbers of all tasks, by how many bytes a follower will have read when it needs each."""
    recipe, rows = plan.settings.recipe, plan.settings.recipe.rows
    listings = {recipe.sources[source].name: (plan.listing(source), tasks) for source, tasks in plan.sources.items()}
    weights = {source.name: source.weight for source in recipe.sources if source.weight is not None}
    stored = {name: int(listing.sizes.sum()) for name, (listing, _) in listings.items()}
    shares = shares_of(stored, [weights, *(stage.weights for stage in rows.stages)])
    needed_after, first = np.full(len(plan.tasks), np.inf), FIRST_WINDOW_UNITS * recipe.unit_size
    for name, (listing, tasks) in listings.items():
        train, validation = (listing.sizes * (listing.splits & bit > 0) for bit in SPLIT_BITS.values())
        if name in shares:
            key = (rows.seed, name) if rows.shuffle else None
            order = first_pass(train, block := block_size(rows.seq_len, rows.shuffle_window, rows.packing), key)
            # A block is needed whole, as soon as its first task is.
            begins = np.diff(np.searchsorted(block_edges(train, block), order, "right"), prepend=-1) != 0
            before = np.maximum.accumulate((np.cumsum(train[order]) - train[order]) * begins)
            needed_after[tasks.start + order] = before / shares[name]
        sample = tasks.start + first_pass(validation, recipe.unit_size, (0, name))[:VALIDATION_WINDOW_UNITS]
        needed_after[sample] = np.minimum(needed_after[sample], first + recipe.unit_size)
    # Hopping between files would fetch a Parquet footer anew for every task. So ranges of files go in stretches that
    # double as a follower's first windows do, and in input order within each.
    ranged = np.array([not task.ranges[0].whole for task in plan.tasks], bool)
    needed_after[ranged] = first * (2 ** np.floor(np.log2(needed_after[ranged] / first + 1)) - 1)
    return list(np.argsort(needed_after, kind="stable").tolist())


def first_pass(stored: Ints, block: int, key: tuple[int, str] | None) -> Ints:
    """The tasks that have a size, as the first pass comes to them."""
    edges = block_edges(stored, block)
    blocks = np.arange(len(edges) - 1)
    if key:
        blocks = spread(len(blocks), np.arange(turns_for(len(blocks))), *key, 0)
        blocks = blocks[blocks != NOBODY]
    order = ranges(edges[blocks], np.diff(edges)[blocks])
    return order[stored[order] > 0]
