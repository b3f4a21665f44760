"""Run an iterator ahead of its consumer, in a thread."""

import queue
import threading
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from typing import TypeVar

T = TypeVar("T")

_WORTH_A_THREAD = 0.001  # seconds


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, up to about `depth` of them made early. An error arrives after the items before it."""
    # A thread can only use the time that the consumer spends elsewhere, so it starts once there is some.
    for item in items:
        handed = time.perf_counter()
        yield item
        if time.perf_counter() - handed > _WORTH_A_THREAD:
            yield from _from_thread(items, depth)
            return


def _from_thread(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    # Waking a thread can cost as much as making an item, so items cross in two groups that take turns.
    size = max(1, depth // 2)
    ready: queue.SimpleQueue[tuple[list[T], BaseException | None]] = queue.SimpleQueue()
    turns: queue.SimpleQueue[None] = queue.SimpleQueue()
    stopped = threading.Event()

    def produce() -> None:
        for wanted in chain([1], repeat(size)):  # the first item is wanted at once
            turns.get()
            if stopped.is_set():
                return
            group: list[T] = []
            try:
                for item in islice(items, wanted):
                    group.append(item)
                    if stopped.is_set():
                        return
            except BaseException as error:
                ready.put((group, error))
                return
            ready.put((group, None))
            if not group:
                return

    def stop() -> None:
        stopped.set()
        turns.put(None)
        with suppress(RuntimeError):  # the collector may close this generator in that very thread
            thread.join(timeout=1)  # it may be waiting on a stream, and then ends later
        ready.put(([], RuntimeError("No more batches are read, because Python is shutting down.")))

    thread = threading.Thread(target=produce, name="prebake-prefetch", daemon=True)
    turns.put(None)
    turns.put(None)
    thread.start()
    # This also runs at exit. A thread that is inside torch while Python shuts down aborts the whole process.
    stop_once = weakref.finalize(thread, stop)
    try:
        while True:
            group, error = ready.get()
            if not group and not error:
                return
            yield from group
            if error:
                raise error
            turns.put(None)
    finally:
        stop_once()
