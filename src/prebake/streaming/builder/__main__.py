"""The background builder of a cache: builds the pools that readers wait for, then the ones they will want next."""

import os
import pickle
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

from prebake import files
from prebake.builder.failure import Failure
from prebake.builder.inputs import Inputs
from prebake.builder.once import folder_lease, machine_lease
from prebake.builder.output import remove_temporary_files
from prebake.builder.plan import Plan
from prebake.builder.prepare import Build
from prebake.builder.queue import TaskQueue
from prebake.builder.receipts import Receipts
from prebake.builder.unit import UnitBuilder
from prebake.errors import StorageError
from prebake.runtime.lease import Lease
from prebake.store.folder import Folder
from prebake.store.sealed import seal
from prebake.streaming.builder.fill import PoolBuilder
from prebake.streaming.builder.sharing import Offers, help_leader
from prebake.streaming.builder.space import Space
from prebake.streaming.protocol.pools import STATUS, Pool, PoolName, Stream, following, read_pool
from prebake.streaming.protocol.readers import ReaderRegistry, ReaderStatus, failure_path

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for readers that are behind, before their pools are evicted
_TOGETHER = 64  # pools between two looks at the cache's room
Wanted = tuple[Stream, PoolName]


class StreamBuilder:
    """Serves the readers whose inputs have this `key`.

    The main thread watches the readers, and at most one other thread builds. That one only reads `_readers`, which is
    replaced and never changed.
    """

    def __init__(self, cache: str, inputs: Inputs, plan: Plan, key: str, workers: int | None) -> None:
        self._cache, self._inputs, self._plan, self._key, self._workers = cache, inputs, plan, key, workers
        self._running = ExitStack()
        self._offers = Offers(cache, key)
        self._pool_builder: PoolBuilder | None = None
        self._readers: dict[str, ReaderStatus] = {}
        self._ready: dict[Wanted, Pool] = {}
        self._put_off: set[Wanted] = set()  # until a reader moves on or asks for them
        self._answered: set[tuple[str, int]] = set()
        self._reports = 0
        self._either_engine = plan.settings, plan.settings.with_reference_engine()

    def serve(self, lease: Lease) -> None:
        """Build pools for as long as there are readers. That runs in a thread, so that it cannot outlast them."""
        registry, building = ReaderRegistry(self._cache), None
        files.write(files.join(self._cache, STATUS), [b"0 its start"])
        while not lease.lost:
            everyone = registry.present()
            readers = {path: reader for path, reader in everyone.items() if reader.stream.inputs == self._key}
            if not readers:
                break
            if readers != self._readers:
                self._put_off.clear()
            self._readers = readers
            self._offers.invite(readers.values())
            if not (building and building.is_alive()):
                awaited = self._awaited()
                if not awaited and any(reader.awaited for path, reader in everyone.items() if path not in readers):
                    break  # a stream of other inputs needs a builder of its own
                if wanted := awaited or self._ahead():
                    building = threading.Thread(target=self._build, args=(*wanted, bool(awaited)), daemon=True)
                    building.start()
            pause = _POLL_SECONDS + len(everyone) / 500
            if building and building.is_alive():
                building.join(pause)
            else:
                time.sleep(pause)
        self._readers = {}  # none is to hear that the workers were ended
        (closing := threading.Thread(target=self._running.close, daemon=True)).start()
        closing.join(1)
        if not lease.lost:
            self._offers.withdraw()

    def _waiting(self) -> dict[str, ReaderStatus]:
        readers = self._readers.items()
        return {
            path: reader for path, reader in readers if reader.awaited and (path, reader.wait) not in self._answered
        }

    def _awaited(self) -> Wanted | None:
        """The first missing pool that a reader is waiting for."""
        asked = [(reader.stream, reader.awaited) for reader in self._waiting().values() if reader.awaited]
        missing = (wanted for wanted in asked if not read_pool(self._cache, *wanted))
        return min(missing, key=lambda wanted: wanted[1].number, default=None)

    def _ahead(self) -> Wanted | None:
        """The first missing pool that follows one which is being read."""
        ready, missing = {}, []
        for stream, name in {(reader.stream, name) for reader in self._readers.values() for name in reader.held}:
            if pool := self._ready.get((stream, name)) or read_pool(self._cache, stream, name):
                ready[stream, name] = pool
                if (after := following(name, pool.entry)) and (stream, after) not in self._put_off:
                    if pool := self._ready.get((stream, after)) or read_pool(self._cache, stream, after):
                        ready[stream, after] = pool
                    else:
                        missing.append((stream, after))
        self._ready = ready
        return min(missing, key=lambda wanted: wanted[1].number, default=None)

    def _build_together(self, stream: Stream, names: list[PoolName]) -> None:
        """Build pools that are awaited along with another. What fails or does not fit is left until it is asked for."""
        try:
            pool_builder = self._pool_builder = self._pool_builder or self._start_workers()
            for first in range(0, len(names), _TOGETHER):
                if not (space := self._space(None)):
                    pool_builder.build_shards(stream, names[first : first + _TOGETHER])
                for name in names[first : first + _TOGETHER]:
                    if space and space.spare() < pool_builder.expected_size(stream, name.strand, name.number):
                        return
                    pool = pool_builder.fill(stream, name, space, lambda: None)
                    files.write(files.join(self._cache, name.path(stream)), [seal(pool)])
        except Exception:
            self._running.close()
            self._pool_builder = None

    def _build(self, stream: Stream, name: PoolName, awaited: bool) -> None:
        """Build a pool, or tell those who wait for it why that failed. One that is not awaited yet may be put off."""
        askers = [reader for reader in self._waiting().values() if (reader.stream, reader.awaited) == (stream, name)]
        others = askers[0].also_awaited if askers else ()
        if missing := [other for other in others if not read_pool(self._cache, stream, other)]:
            self._build_together(stream, missing)
        try:
            pool_builder = self._pool_builder = self._pool_builder or self._start_workers()
            size = pool_builder.expected_size(stream, name.strand, name.number)
            patience = time.monotonic() + _GRACE_SECONDS
            while (space := self._space((stream, name) if awaited else None)) and space.spare() < size:
                if not awaited:
                    self._put_off.add((stream, name))
                    return
                if time.monotonic() > patience or not space.holds_back():
                    break
                time.sleep(_POLL_SECONDS)
            pool = pool_builder.fill(stream, name, space, lambda: None if space else self._finish_dataset())
            files.write(files.join(self._cache, name.path(stream)), [seal(pool)])
        except Exception as error:
            self._running.close()
            self._pool_builder = None
            # An error found ahead of the readers is met again, and told, when they come to that pool.
            self._put_off.add((stream, name))
            for path, reader in self._waiting().items():
                if (reader.stream, reader.awaited) == (stream, name):
                    Failure.write(failure_path(path), str(reader.wait), error)
                    self._answered.add((path, reader.wait))
        finally:
            self._ready = {}

    def _start_workers(self) -> PoolBuilder:
        builder = UnitBuilder(self._plan.settings, self._cache)
        queue = self._running.enter_context(TaskQueue(builder, "local", self._workers))
        return PoolBuilder(self._plan, queue, self._report, self._offers)

    def _space(self, awaited: Wanted | None) -> Space | None:
        """The cache's room, or None if it has no limit.

        Readers keep their pools unless another pool is awaited. Even then the reader that waits keeps its own, since
        one batch can hold rows of both.
        """
        readers = list(self._readers.values())
        limits = [reader.limit for reader in readers if reader.limit]
        if not limits:
            return None

        def paths(chosen: list[ReaderStatus]) -> list[str]:
            wanted = {(reader.stream, name) for reader in chosen for name in (*reader.held, reader.awaited) if name}
            found = ((stream, pool) for stream, name in wanted if (pool := read_pool(self._cache, stream, name)))
            return [path for stream, pool in found for path in (pool.name.path(stream), *pool.paths())]

        spared = [reader for reader in readers if awaited in (None, (reader.stream, reader.awaited))]
        if awaited and spared:  # the others may have skipped ahead
            spared = [max(spared, key=lambda reader: sum(name.number for name in reader.held))]
        ahead = [path for (stream, name), pool in self._ready.items() for path in (name.path(stream), *pool.paths())]
        return Space(self._cache, min(limits), needed=paths(spared), held=paths(readers) + ahead)

    def _finish_dataset(self) -> None:
        """Once every task has been built, the cache becomes a dataset."""
        for settings in self._either_engine:
            if Receipts(Folder(self._cache), settings).cover(self._plan.tasks):
                self._report("the manifest")
                planned = partial(Plan, settings, self._plan.tasks)
                Build(self._inputs, planned, self._cache, "local", self._workers, keep_other=True).run()
                return

    def _report(self, missing: str) -> None:
        self._reports += 1
        # Written over and then cut: ext4 flushes a file that was emptied first, which takes milliseconds.
        with suppress(OSError), open(files.join(self._cache, STATUS), "rb+") as file:
            file.write(f"{self._reports} {missing}".encode(errors="replace"))
            file.truncate()


def main() -> None:
    cache, inputs, plan, key, workers = pickle.load(sys.stdin.buffer)
    leads = sys.argv[2] == "leader"
    lease = folder_lease(cache, "stream") if leads else machine_lease(cache, "stream")
    if lease.take():
        with suppress(BrokenPipeError):
            os.write(int(sys.argv[1]), b"!")  # to the reader that started this process
        try:
            if leads:
                remove_temporary_files(cache)
                StreamBuilder(cache, inputs, plan, key, workers).serve(lease)
                if not lease.lost:
                    files.remove(files.join(cache, STATUS))
            else:
                help_leader(cache, plan, key, workers)
        except StorageError as error:
            print(error, file=sys.stderr, flush=True)
        finally:
            lease.release()
    os._exit(0)  # the workers follow when their pipes close


if __name__ == "__main__":
    main()
