"""Passes over made-up sources, whose tasks hold more or fewer units than their sizes suggest."""

import random
from collections import Counter

import msgspec
import numpy as np
import pytest

from prebake.order.windows import Passes, Place, Sizes, block_edges

UNIT = 100


class Tasks:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.stored = [rng.choice([0, 1, 30, 100, 100, 150, 900, 4000]) for _ in range(rng.randint(1, 60))] + [50]
        self.estimates = [size * rng.choice([1, 1, 4]) for size in self.stored]
        self.units = [round(size / UNIT * rng.choice([0, 0.2, 1, 1, 5])) + rng.randint(0, 1) for size in self.estimates]
        window = rng.choice([1, 300, 2000, 10**6])
        self.sizes = Sizes(UNIT, min(window, rng.choice([50, 100, 450])), window, rng.choice([UNIT, window]))
        self.key = rng.choice([None, (seed, "web"), (seed, "web")])
        self.all = [(task, unit) for task, size in enumerate(self.stored) if size for unit in range(self.units[task])]

    def extents(self, tasks):
        return [self.estimates[task] for task in tasks]

    def passes(self, *changed):
        return Passes(self, np.array(self.stored), self.sizes, self.key, *changed)

    def units_of(self, piece):
        return range(self.units[piece.task])[piece.first : piece.stop]

    def windows(self, passes, place):
        """Each window's place and units, to the end of the pass."""
        epoch, found = place.epoch, []
        while place.epoch == epoch:
            window = passes.window(place, lambda pieces: [len(self.units_of(piece)) for piece in pieces])
            pieces = [piece for block in window.blocks for piece in block]
            found.append((place, [(piece.task, unit) for piece in pieces for unit in self.units_of(piece)]))
            place = window.following
            self.whole = window.whole
            assert 0 < window.share <= 1 and len(found) < 10_000
        return found


def units_in(windows):
    return [unit for _, units in windows for unit in units]


@pytest.mark.parametrize("seed", range(60))
def test_each_pass_has_every_unit_once_and_a_long_task_is_read_from_its_start(seed):
    tasks = Tasks(seed)
    for epoch in range(2):
        units = units_in(tasks.windows(tasks.passes(), Place(epoch)))
        assert sorted(units, key=lambda unit: unit[0]) == tasks.all
        # The short tasks of a block are packed together, and so may come before a long one that lies between them.
        blocks = np.searchsorted(block_edges(np.array(tasks.stored), tasks.sizes.block), [t for t, _ in units], "right")
        assert tasks.key or blocks.tolist() == sorted(blocks)


@pytest.mark.parametrize("seed", range(40))
def test_a_place_is_all_that_is_needed_to_go_on(seed):
    tasks = Tasks(seed)
    windows = tasks.windows(tasks.passes(), Place())
    at = random.Random(seed).randrange(len(windows))
    place = msgspec.json.decode(msgspec.json.encode(windows[at][0]), type=Place)
    assert tasks.windows(tasks.passes(), place) == windows[at:]


@pytest.mark.parametrize("seed", range(60))
def test_after_changes_a_pass_has_just_what_was_left(seed):
    tasks, rng, read, progress = Tasks(seed), random.Random(seed), [], None
    for change in range(3, -1, -1):
        passes = tasks.passes(0, progress)
        windows = tasks.windows(passes, Place())
        at = rng.randrange(len(windows)) if change else len(windows)
        read += [unit for unit in units_in(windows[:at]) if not (progress and len(progress.of(*unit)))]
        if change:
            progress = passes.before(windows[at][0])
            tasks.sizes, tasks.key = (other := Tasks(seed + 100 * change)).sizes, other.key
    assert sorted(read) == tasks.all


def test_a_window_is_a_few_blocks_from_all_over_the_source_and_others_in_each_pass():
    tasks = Tasks(0)
    tasks.stored = tasks.estimates = [UNIT] * 256
    tasks.units, tasks.sizes, tasks.key = [1] * 256, Sizes(UNIT, UNIT, 16 * UNIT, 16 * UNIT), (0,)
    first, second = ([units for _, units in tasks.windows(tasks.passes(), Place(epoch))] for epoch in range(2))
    assert all(Counter(task // 64 for task, _ in units) == dict.fromkeys(range(4), 4) for units in first + second)
    assert not set(map(tuple, first)) & set(map(tuple, second))


@pytest.mark.parametrize("window", range(300, 1300, 100))
def test_a_window_is_called_whole_only_if_it_is_in_every_later_pass(window):
    tasks = Tasks(0)
    tasks.stored, tasks.estimates, tasks.units = [100, 100, 100], [100, 400, 400], [1, 4, 4]
    tasks.sizes, tasks.key = Sizes(4 * UNIT, UNIT, window, window), (0,)
    passes = [(len(tasks.windows(tasks.passes(), Place(epoch))), tasks.whole) for epoch in range(12)]
    assert not any(whole for _, whole in passes) or set(passes) == {(1, True)}
    assert window < 1200 or tasks.whole
