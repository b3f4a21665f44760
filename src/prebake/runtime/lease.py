"""Leases between processes that share a disk."""

import os
import time
from contextlib import suppress
from weakref import WeakSet

from prebake import files
from prebake.files.local import explained

LEASE_SECONDS = 20.0  # a holder that is frozen, or dead on another machine, is replaced after this long

_taken: WeakSet["Lease"] = WeakSet()


class Lease:
    """A right that one live process holds at a time. It needs no flock, which some NFS and Lustre mounts refuse."""

    def __init__(self, path: str) -> None:
        from filelock import SoftFileLease

        self.path = path
        self._lease = SoftFileLease(self.path, lease_duration=LEASE_SECONDS, thread_local=False)
        self._empty: tuple[int, float] | None = None  # the time of an empty file, and when this process first saw it

    def take(self) -> bool:
        """Take it if it is free, without waiting, and return whether this process now holds it."""
        with explained("write", self.path):
            try:
                self._lease.acquire(blocking=False)
            except TimeoutError:
                self._clear_if_abandoned()
                return False
        _taken.add(self)
        return True

    def release(self) -> None:
        self._lease.release()

    def is_free(self) -> bool:
        """Whether no live process holds it. A dead holder on another machine is found out by asking again and again."""
        if free := self.take():
            self.release()
        return free

    @property
    def lost(self) -> bool:
        """Whether another process has taken it from this one."""
        # Read afresh: a process that has just woken has not had a heartbeat yet.
        try:
            return (self._lease.token or "?").encode() not in files.read(self.path)
        except FileNotFoundError:
            return True

    def _clear_if_abandoned(self) -> None:
        """A process that dies between making the file and writing to it leaves an empty one, which never expires."""
        with suppress(FileNotFoundError):
            status = os.stat(self.path)
            if status.st_size:
                self._empty = None
            elif not self._empty or self._empty[0] != status.st_mtime_ns:
                self._empty = status.st_mtime_ns, time.monotonic()
            elif time.monotonic() - self._empty[1] > LEASE_SECONDS:
                os.remove(self.path)


def release_all() -> None:
    """Let go of every lease, for a process that ends without waiting for its threads."""
    for lease in list(_taken):
        lease.release()
