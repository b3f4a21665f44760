"""The one queue of tasks, which `prepare`, helping machines, the parts of a job array and streams all draw from.

A task with a receipt is done. The others go to an executor, a bounded number at a time, until the first failure.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from msgspec.structs import replace

from prebake import files
from prebake.builder.claims import Claim, HelpersClaims, LeadersClaims
from prebake.builder.processes import ProcessExecutor
from prebake.builder.progress import Progress
from prebake.builder.rejects import Rejected, explain, known_lines
from prebake.builder.unit import UnitBuilder
from prebake.errors import DataError, UsageError, require, suggestion
from prebake.files import FileInfo
from prebake.readers import Task
from prebake.runtime.processes import usable_cores
from prebake.store.outline import BuiltUnit

if TYPE_CHECKING:
    from prebake.builder.ray import RayExecutor

P = ParamSpec("P")
T = TypeVar("T")

_MOST_FED = 128  # large files that this process reads for the workers; with more, each worker reads its own
_SEARCHED_SIZE = 2**28  # up to so much input, a bad record is reported only once it is known to be the first
EXECUTORS = ("local", "ray")


class TaskQueue:
    """Has tasks built by workers. `listed` holds each source's files, which workers on other machines must see too."""

    def __init__(
        self, builder: UnitBuilder, executor: str, workers: int | None, listed: Sequence[Sequence[FileInfo]] = ()
    ) -> None:
        self.builder = builder
        self._on_a_cluster = executor == "ray"
        self._start_executor = partial(start_executor, executor, workers=workers, listed=listed)
        self._executor = self._start_executor(self.builder)
        self._progress = Progress(0)
        self._readers = ThreadPoolExecutor(readers := min(self._executor.workers, 16), "prebake-reader")
        self._idle_readers = threading.Semaphore(readers)  # so that no more is claimed than can be begun
        # Guards the two fields below, which workers' callbacks change from other threads.
        self._changed = threading.Condition()
        self._in_flight = 0
        self._failed = False

    @property
    def capacity(self) -> int:
        """How many calls may be in flight. A cluster grows and shrinks."""
        return 2 * self._executor.workers

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._failed = True
            self._changed.notify_all()
        self._executor.close()
        self._readers.shutdown(cancel_futures=True)

    def build(
        self,
        tasks: Sequence[Task],
        *,
        order: Sequence[int] | None = None,
        claims: LeadersClaims | None = None,
        afresh: bool = False,
    ) -> list[list[BuiltUnit]]:
        """The units of each of these tasks, once all are built. With `afresh`, receipts count for nothing.

        `order` holds the tasks' numbers in the order to build them in. With a leader's `claims`, other machines help.
        """
        results: list[list[BuiltUnit] | None]
        results = [None for _ in tasks] if afresh else self.builder.receipts.read_all(tasks)
        unbuilt = [number for number in order or range(len(tasks)) if results[number] is None]
        left = sum(tasks[number].size for number in unbuilt)
        try:
            with Progress(left) as self._progress:
                for number, units in self.draw(tasks, unbuilt, claims):
                    results[number] = units
        except Rejected as rejected:
            first = self._first_rejected(tasks, results) if order and left <= _SEARCHED_SIZE else None
            before = [units or [] for units in takewhile(lambda units: units is not None, results)]
            raise DataError(explain(first or rejected, known_lines(tasks, before))) from None
        built = [units or [] for units in results]
        distrusted = self.distrust_engine(unit for units in built for unit in units)
        return self.build(tasks, order=order) if distrusted else built

    def draw(
        self, tasks: Sequence[Task], numbers: Sequence[int], claims: LeadersClaims | HelpersClaims | None
    ) -> Iterator[tuple[int, list[BuiltUnit]]]:
        """Build the tasks with these numbers, as far as `claims` gives them to this process. Yields each when done."""
        fair_share = sum(tasks[number].size for number in numbers) / min(self.capacity, _MOST_FED)
        drawn: deque[int] = deque()

        def started() -> Iterator[Future[list[BuiltUnit]]]:
            claimed = claims.draw(numbers, lambda: self._failed) if claims else ((n, Claim.OURS) for n in numbers)
            for number, claim in claimed:
                if claim is Claim.THEIRS:
                    self._progress.advance(tasks[number].size, 0)
                    continue
                drawn.append(number)
                if claim is Claim.LEFT and (receipt := self.builder.receipts.read(tasks[number])) is not None:
                    done: Future[list[BuiltUnit]] = Future()  # another machine has built it
                    done.set_result([replace(unit, reused=False) for unit in receipt])
                    yield done
                else:
                    yield self._start_unbuilt(tasks[number], fair_share)

        for units in self.results(started()):
            yield drawn.popleft(), units

    def assist(self, tasks: Sequence[Task], order: Sequence[int], claims: HelpersClaims) -> int:
        """Build those of these tasks that no other machine has claimed, and return the number of their units."""
        receipts = self.builder.receipts.read_all(tasks)
        unbuilt = [number for number in order if receipts[number] is None]
        return sum(len(units) for _, units in self.draw(tasks, unbuilt, claims))

    def distrust_engine(self, built: Iterable[BuiltUnit]) -> bool:
        """Switch to the reference engine if the fast one was caught in these units. The caller then builds them again.

        Only a sample is checked, so it may have been wrong in other units too. No call may be in flight.
        """
        if not any(unit.disagreed for unit in built):
            return False
        logging.getLogger("prebake").warning("gigatoken disagreed with the reference, which now redoes all the work.")
        self._executor.close()
        self.builder = UnitBuilder(self.builder.settings.with_reference_engine(), self.builder.folder.url)
        self._executor = self._start_executor(self.builder)
        return True

    def submit(self, method: Callable[Concatenate[UnitBuilder, P], T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Call a method of the builder on some worker. Waits for room, and raises CancelledError after any failure."""
        # The hub limits questions about where it serves a file, so workers that share a file are told instead.
        shared = [span for task in args if isinstance(task, Task) for span in task.ranges if not span.whole]
        locations = files.locate([file.url for span in shared for file in (span.file, span.index) if file])
        call = partial(_call, locations, methodcaller(method.__name__, *args, **kwargs))  # a subclass may override it
        with self._changed:
            self._changed.wait_for(lambda: self._failed or self._in_flight < self.capacity)
            if self._failed:
                raise CancelledError
            self._in_flight += 1
        builds = method in (UnitBuilder.build_task, UnitBuilder.build_unit)
        future = self._executor.submit(call, overlap=builds and self.builder.may_overlap)
        future.add_done_callback(self._call_ended)
        return future

    def on_workers(self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """The results of calling a function with the output folder and each of these arguments."""
        return self.results(self.submit(UnitBuilder.on_folder, function, *call) for call in calls)

    def results(self, futures: Iterable[Future[T]]) -> Iterator[T]:
        """The results in order. After a failure the calls in flight end first, and the earliest error is raised."""
        waiting: deque[Future[T]] = deque()
        try:
            for future in futures:
                waiting.append(future)
                while waiting and waiting[0].done() and not waiting[0].exception():
                    yield waiting.popleft().result()
        except CancelledError:
            pass
        while waiting and not waiting[0].exception():
            yield waiting.popleft().result()
        errors = [error for future in waiting if (error := future.exception())]
        if errors or self._failed:
            raise next((error for error in errors if not isinstance(error, CancelledError)), CancelledError())

    def _first_rejected(self, tasks: Sequence[Task], results: list[list[BuiltUnit] | None]) -> Rejected | None:
        """Go on in input order up to the first bad record. No call may be in flight."""
        self._failed, self._progress = False, Progress(0)
        try:
            for number, units in self.draw(tasks, [n for n, units in enumerate(results) if units is None], None):
                results[number] = units
        except Rejected as rejected:
            return rejected
        return None

    def _start_unbuilt(self, task: Task, fair_share: float) -> Future[list[BuiltUnit]]:
        # Among many files each worker reads its own. One that would keep the others waiting is read here for all.
        large = sum(span.file.size for span in task.ranges) > fair_share
        only_here = self._on_a_cluster and files.is_unstored(task.ranges[0].file.url)
        if only_here or (large and self.builder.receipts.is_long(task)):
            self._idle_readers.acquire()
            future = self._readers.submit(self._feed, task)
            future.add_done_callback(self._note_failure)
            future.add_done_callback(lambda _: self._idle_readers.release())
            return future
        return self.submit(UnitBuilder.build_task, task)

    def _feed(self, task: Task) -> list[BuiltUnit]:
        units = self.builder.read_units(task)
        built = self.results(self.submit(UnitBuilder.build_unit, task.source, unit) for unit in units)
        return self.builder.record_task(task, built)

    def _call_ended(self, future: Future[Any]) -> None:
        if not self._note_failure(future):
            result = future.result()
            for unit in result if isinstance(result, list) else [result]:
                if isinstance(unit, BuiltUnit):
                    self._progress.advance(unit.progress, unit.shard.train.tokens + unit.shard.validation.tokens)
        with self._changed:
            self._in_flight -= 1
            self._changed.notify_all()

    def _note_failure(self, future: Future[Any]) -> bool:
        if failed := future.cancelled() or future.exception() is not None:
            with self._changed:
                self._failed = True
                self._changed.notify_all()
        return failed


def _call(locations: dict[str, files.Location], method: Callable[[UnitBuilder], T], builder: UnitBuilder) -> T:
    files.learn(locations)
    return method(builder)


def check_executor(name: str, workers: int | None) -> None:
    if name not in EXECUTORS:
        raise UsageError(f'There is no executor "{name}". {suggestion(name, EXECUTORS)}')
    if name == "ray":
        require("ray", "ray")
    if workers is not None and workers < 1:
        raise UsageError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")


def start_executor(
    name: str, builder: UnitBuilder, workers: int | None, listed: Sequence[Sequence[FileInfo]] = ()
) -> "ProcessExecutor | RayExecutor":
    if name == "ray":
        from prebake.builder.ray import RayExecutor

        return RayExecutor(builder, workers, listed)
    return ProcessExecutor(builder, workers or usable_cores())
