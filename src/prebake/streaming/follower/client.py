"""A follower makes its own pools: it packs the build's shards, once for each machine."""

import copy
import os
import threading
import time
from collections import defaultdict
from functools import partial

from prebake import files
from prebake.builder.once import folder_lease
from prebake.builder.receipts import BuiltUnit
from prebake.errors import PrebakeError
from prebake.store.sealed import seal
from prebake.streaming.follower.build import FollowedBuild, NotBuilt
from prebake.streaming.follower.folder import OWN_FOLDERS, FollowedFolder
from prebake.streaming.follower.walk import FollowedReceipts, ReceiptWalk
from prebake.streaming.protocol.packing import PoolPacker, pool_of
from prebake.streaming.protocol.pools import Pool, PoolName, Stream, following, read_pool

_AHEAD_SECONDS = 5.0  # between two tries at a pool that is not needed yet


class FollowerClient:
    """The `PoolClient` of a follower. Each process has its own."""

    def __init__(self, build: FollowedBuild, folder: FollowedFolder, stream: Stream, packer: PoolPacker) -> None:
        self.pid = os.getpid()
        self._build, self._folder, self._stream, self._packer = build, folder, stream, packer
        self._lock = threading.Lock()  # guards the packer and the receipts: pools are also made ahead, by a thread
        self._receipts: dict[PoolName, FollowedReceipts] = {}  # of the pools that have been tried in vain
        self._next: dict[PoolName, PoolName | None] = {}  # after each pool that was fetched, until that is made
        self._resting = 0.0  # until when nothing is tried ahead
        self._ahead: threading.Thread | None = None

    def fetch(self, name: PoolName, others: tuple[PoolName, ...] = ()) -> Pool:
        pool = self._read(name) or self._build.wait_for(partial(self._make_once, name))
        self._next[name] = following(name, pool.entry)
        return pool

    def hold(self, name: PoolName) -> None:
        if not (after := self._next.get(name)) or (self._ahead and self._ahead.is_alive()):
            return
        if time.monotonic() >= self._resting:
            self._ahead = threading.Thread(target=self._make_ahead, args=(name, after), daemon=True)
            self._ahead.start()

    def _make_ahead(self, name: PoolName, after: PoolName) -> None:
        try:
            self._build.refresh()
            self._make_once(after)
            self._next.pop(name, None)
        except (NotBuilt, PrebakeError):  # an error is met again, and raised, when that pool is needed
            self._resting = time.monotonic() + _AHEAD_SECONDS

    def _read(self, name: PoolName) -> Pool | None:
        return read_pool(self._folder.own.url, self._stream, name, OWN_FOLDERS)

    def _make_once(self, name: PoolName) -> Pool:
        """Of a machine's ranks, one makes the pool and the others find it."""
        lease = folder_lease(self._folder.own.url, "follower")
        with self._lock:
            while not lease.take():
                if pool := self._read(name):
                    return pool
                time.sleep(0.02)
            try:
                return self._read(name) or self._make(name)
            finally:
                lease.release()

    def _make(self, name: PoolName) -> Pool:
        receipts = self._receipts.setdefault(name, FollowedReceipts(self._build))
        walk = ReceiptWalk(receipts, self._stream, name)
        found = list(walk.steps(self._stream.pool_size(name.strand, name.number)))
        receipts.check(found, copy.copy(self._folder))
        built: dict[int, list[BuiltUnit]] = defaultdict(list)
        for some in sorted(found, key=lambda some: (some.task, some.first)):
            built[self._build.outline.tasks[some.task].source] += some.units
        members = [self._packer.pack(self._stream, source, units) for source, units in sorted(built.items())]
        pool = pool_of(name, members, walk.position)
        self._packer.record(self._stream, pool, built)
        files.write(self._folder.own.join(name.path(self._stream)), [seal(pool)])
        del self._receipts[name]
        return pool
