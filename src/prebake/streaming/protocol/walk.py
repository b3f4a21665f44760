"""The sequence of a strand's units. It depends on the input and the settings, never on timing."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from prebake.builder.order import epoch_order
from prebake.order.arrays import Ints
from prebake.streaming.protocol.pools import PoolName, Stream, WalkPosition

S = TypeVar("S")

LANES = 16  # long tasks, such as compressed files, that are read in turn


@dataclass
class _Lane:
    place: int  # of its task in the epoch's order
    taken: int = 0


class Walk(ABC, Generic[S]):
    """Goes on from a pool's start in steps, each a short task or one unit of a long one.

    A builder's walk reads the input, and a follower's reads receipts. `task_sources` holds each task's source.
    """

    def __init__(self, task_sources: Ints, stream: Stream, name: PoolName) -> None:
        self._stream, self._strand = stream, name.strand
        self._tasks = np.flatnonzero(np.isin(task_sources, stream.strands[name.strand].sources))
        self._enter(name.start)

    @abstractmethod
    def _extent(self, task: int, following: list[int]) -> int:
        """About how many bytes of records a task holds. The `following` tasks are likely to be asked about next."""

    @abstractmethod
    def _short_task(self, task: int, size: int) -> S:
        """The step for all of a short task."""

    @abstractmethod
    def _unit(self, task: int, number: int) -> tuple[S, int] | None:
        """The step for the next unit of a long task and its bytes of records, or None at the task's end."""

    @property
    def position(self) -> WalkPosition:
        lanes = tuple((lane.place, lane.taken) if lane else () for lane in self._lanes)
        return WalkPosition(self._epoch, self._next_task, lanes if any(lanes) else ())

    def steps(self, size: int) -> Iterator[S]:
        """About `size` bytes of records: at least one unit, and nothing of the next epoch."""
        taken = 0
        while self._next_task < len(self._order) or any(self._lanes):
            if self._is_full(taken, size):
                return
            if found := self._take_turn():
                taken += found[1]
                yield found[0]
        self._enter(WalkPosition(self._epoch + 1))

    def short_tasks_ahead(self, size: int) -> list[int]:
        """The short tasks among the next `size` bytes. They are those of the next steps, unless long ones intervene."""
        found, taken = [], 0
        for place in range(self._next_task, len(self._order)):
            if self._is_full(taken, size):
                break
            taken += (extent := self._extent_at(place))
            if not self._is_long(extent):
                found.append(int(self._order[place]))
        return found

    def _is_full(self, taken: int, size: int) -> bool:
        return taken > 0 and taken + self._stream.unit_size // 2 > size

    def _is_long(self, extent: int) -> bool:
        return extent > 2 * self._stream.unit_size

    def _extent_at(self, place: int) -> int:
        return self._extent(int(self._order[place]), self._order[place + 1 : place + 8].tolist())

    def _enter(self, start: WalkPosition) -> None:
        settings = self._stream.settings
        self._epoch, self._next_task = start.epoch, start.next_task
        self._order = epoch_order(self._tasks, settings, self._strand, start.epoch)
        lanes = start.lanes or [()] * (LANES if settings.shuffle else 1)
        self._lanes = deque(_Lane(lane[0], lane[1]) if lane else None for lane in lanes)

    def _take_turn(self) -> tuple[S, int] | None:
        """The first lane gives a step, if it has one, and goes to the back."""
        lane, found = self._lanes.popleft(), None
        if lane is None and self._next_task < len(self._order):
            place, self._next_task = self._next_task, self._next_task + 1
            if self._is_long(size := self._extent_at(place)):
                lane = _Lane(place)
            else:
                found = self._short_task(int(self._order[place]), size), size
        if lane and (found := self._unit(int(self._order[lane.place]), lane.taken)):
            lane.taken += 1
        else:
            lane = None
        self._lanes.append(lane)
        return found
