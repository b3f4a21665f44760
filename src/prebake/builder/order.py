"""The order in which a stream reads tasks. `prepare` builds them in that order too, so that a follower starts early."""

from collections.abc import Mapping, Sequence

import numpy as np

from prebake.order.arrays import Ints
from prebake.order.spread import spread
from prebake.readers import Task
from prebake.recipe.schema import Recipe, RowSettings

FIRST_POOL_UNITS = 8
MOST_VALIDATION_TASKS = 32  # of each source


def strand_shares(recipe: Recipe) -> list[tuple[tuple[int, ...], float]]:
    """The numbers of the sources that share their pools in a stream, each group with its share of the window."""
    numbers = trained_sources(recipe)
    mixes = [recipe_weights(recipe), *(stage.weights for stage in recipe.rows.stages)]
    strands = named_strands(list(numbers), mixes)
    return [(tuple(numbers[name] for name in names), share) for names, share in strands]


def named_strands(
    trained: Sequence[str], mixes: Sequence[Mapping[str, float] | None]
) -> list[tuple[tuple[str, ...], float]]:
    """The strands as names of sources, each with its share. The first mix that weights a source decides both."""
    shares: dict[str, float] = {}
    for weights in mixes:
        if not weights:
            return [(tuple(trained), 1.0)] if trained else []
        total = sum(weights.get(name, 0) for name in trained)
        shares |= {name: weights[name] / total for name in trained if weights.get(name) and name not in shares}
    return [((name,), share) for name, share in shares.items()]


def trained_sources(recipe: Recipe) -> dict[str, int]:
    """The number of each source that has a share to train on, by its name."""
    return {source.name: n for n, source in enumerate(recipe.sources) if source.train != 0 and source.validation < 1}


def recipe_weights(recipe: Recipe) -> dict[str, float] | None:
    return {source.name: source.weight for source in recipe.sources if source.weight is not None} or None


def epoch_order(tasks: Ints, settings: RowSettings, strand: int, epoch: int) -> Ints:
    """The numbers of a strand's tasks, as this epoch reads them."""
    return tasks[spread(len(tasks), settings.seed, strand, epoch, "tasks")] if settings.shuffle else tasks


def validation_order(count: int) -> list[int]:
    """The order in which a stream tries a source's tasks for its validation rows, whatever the seed."""
    return list(spread(count, "validation").tolist())


def building_order(recipe: Recipe, tasks: Sequence[Task]) -> list[int]:
    """The numbers of all tasks, by how many bytes a stream will have read when it needs each."""
    sources, sizes = np.array([task.source for task in tasks]), np.array([task.size for task in tasks])
    needed_after = np.full(len(tasks), np.inf)
    for strand, (members, share) in enumerate(strand_shares(recipe)):
        order = epoch_order(np.flatnonzero(np.isin(sources, members)), recipe.rows, strand, 0)
        needed_after[order] = (np.cumsum(sizes[order]) - sizes[order]) / share
    for number, source in enumerate(recipe.sources):
        if source.validation:
            own = np.flatnonzero(sources == number)
            sample = own[validation_order(len(own))[:MOST_VALIDATION_TASKS]]
            needed_after[sample] = np.minimum(needed_after[sample], (FIRST_POOL_UNITS + 1) * recipe.unit_size)
    # Hopping between files would fetch a Parquet footer anew for every task. So ranges of files go in stretches that
    # double as a stream's first pools do, and in input order within each.
    first, ranged = FIRST_POOL_UNITS * recipe.unit_size, np.array([not task.ranges[0].whole for task in tasks], bool)
    needed_after[ranged] = first * (2 ** np.floor(np.log2(needed_after[ranged] / first + 1)) - 1)
    return list(np.argsort(needed_after, kind="stable").tolist())
