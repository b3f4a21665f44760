"""Lets any number of processes prepare one folder, without a barrier.

One process of each machine works, and the others wait. One machine leads, and the others help it with its tasks.
The leases only save work, since two builders would write the same bytes. Those who wait or follow learn from files
that the build is alive, or why it failed.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec

from prebake import files
from prebake.builder.progress import say
from prebake.errors import DataError, PrebakeError, StorageError, UsageError, printable
from prebake.identity import canonical, key_of
from prebake.runtime.lease import Lease
from prebake.runtime.processes import this_machine
from prebake.runtime.rank import is_first_rank
from prebake.store.folder import LAYOUTS, SHARDS, WORK
from prebake.store.outline import RECEIPTS
from prebake.store.sealed import read_json

T = TypeVar("T")

STALL_SECONDS = 3600.0  # a live builder that publishes nothing for this long is reported
_POLL_SECONDS = 0.1
_KINDS = {kind.__name__: kind for kind in (UsageError, DataError, StorageError)}
BEAT_SECONDS = 10.0


class LeaseLost(Exception):
    """Another process took over while this one was frozen."""


def folder_lease(output: str, role: str = "builder") -> Lease:
    """The right to build in a folder, or to play another role there that only one process may."""
    return Lease(os.path.join(output, WORK, f"{role}.lease"))


def machine_lease(output: str, role: str) -> Lease:
    """The right to play a role in a folder that only one process of each machine may."""
    return folder_lease(output, f"{role}-{key_of(this_machine())[:16]}")


def run_once(
    output: str,
    stamp: str,
    ready: Callable[[], T | None],
    build: Callable[[Lease], T],
    assist: Callable[[Lease], bool] = lambda _: True,
) -> T:
    """Lead the build, help the machine that leads it, or wait. `ready` gives the result once it exists.

    `assist` is given the leader's lease, and is called again until it returns True.
    """
    # `seat` makes this process the one that works on its machine, and `lease` makes it the leader.
    seat, lease = machine_lease(output, "builder"), folder_lease(output)
    failure_path = os.path.join(output, WORK, "failure.json")
    earlier = Failure.read(failure_path)
    watch = _Watch(output)
    seated = helped = False
    try:
        while True:
            seated = seated or seat.take()
            leading = seated and lease.take()
            try:
                # Waiters look for the end too, so that a thousand ranks need not take the lease in turn.
                if (result := ready()) is not None:
                    return result
                failure = Failure.read(failure_path)
                if failure and failure != earlier and failure.stamp == stamp:
                    raise failure.error()
                if leading:
                    try:
                        return build(lease)
                    except Exception as error:
                        if not lease.lost:
                            Failure.write(failure_path, stamp, error)
                            raise
            finally:
                lease.release()
            if seated and not leading and not helped:
                helped = assist(lease)
            watch.wait()
    finally:
        seat.release()


class _Watch:
    """Waits for another builder, and fails once that has finished nothing for too long. The job may take any time."""

    def __init__(self, output: str) -> None:
        self._output = output
        self._signs = self._signs_of_progress()
        self._changed = self._started = time.monotonic()
        self._told = not is_first_rank()

    def wait(self) -> None:
        waited = time.monotonic() - self._started
        time.sleep(min(2.0, _POLL_SECONDS + waited / 50))
        if not self._told and waited > 5:
            self._told = True
            say(f"Waiting for another process that is building in {files.display(self._output)}")
        if (signs := self._signs_of_progress()) != self._signs:
            self._signs, self._changed = signs, time.monotonic()
        elif time.monotonic() - self._changed > STALL_SECONDS:
            raise PrebakeError(
                f"The process that is building in {files.display(self._output)} has finished nothing for "
                f"{STALL_SECONDS:.0f} seconds.\nEnd it ({WORK}/builder.lease there names it) and run again."
            )

    def _signs_of_progress(self) -> list[int]:
        paths = [os.path.join(self._output, name) for name in (SHARDS, LAYOUTS, RECEIPTS)]
        return [os.stat(path).st_mtime_ns for path in paths if os.path.isdir(path)]


class Failure(msgspec.Struct):
    """A builder's error, as other processes read it from a file."""

    attempt: str  # random, so that the same error in a later run differs from this one
    stamp: str  # who is meant: those that wait for these inputs, or a stream's reader in this one wait
    kind: str  # the public class that the error belongs to
    message: str

    @classmethod
    def of(cls, stamp: str, error: Exception) -> "Failure":
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
        message = str(error) if isinstance(error, PrebakeError) else f"The builder failed: {files.redact(repr(error))}"
        return cls(os.urandom(8).hex(), stamp, kind, printable(message))

    @classmethod
    def write(cls, path: str, stamp: str, error: Exception) -> None:
        with suppress(StorageError, OSError):  # on a full disk, each waiter finds that out for itself
            files.write(path, [canonical(cls.of(stamp, error))])

    @classmethod
    def read(cls, path: str) -> "Failure | None":
        with suppress(StorageError):
            return read_json(path, cls)
        return None

    def error(self) -> PrebakeError:
        return _KINDS.get(self.kind, PrebakeError)(self.message)


class Heartbeat(msgspec.Struct, frozen=True):
    """What a part writes every few seconds. It holds no time, since machines' clocks differ: `beat` changes."""

    parts: int
    beat: str
    failure: Failure | None = None


@contextmanager
def beating(output: str, part: int, parts: int, lease: Lease | None) -> Iterator[None]:
    """Show that this part is at work, and leave its error behind if it fails while it still has its `lease`."""
    path, ended = _heartbeat_path(output, part), threading.Event()

    def write(failure: Failure | None = None) -> None:
        with suppress(StorageError):  # the build meets the same fault, and reports it
            files.write(path, [canonical(Heartbeat(parts, os.urandom(8).hex(), failure))])

    def keep_beating() -> None:
        while not ended.wait(BEAT_SECONDS):
            write()

    write()
    (thread := threading.Thread(target=keep_beating, name="prebake-heartbeat", daemon=True)).start()
    failure = None
    try:
        yield
    except BaseException as error:
        failure = Failure.of("", error if isinstance(error, Exception) else PrebakeError("It was interrupted."))
        raise
    finally:
        ended.set()
        thread.join()
        if failure and not (lease and lease.lost):
            write(failure)
        elif not failure:
            files.remove(path)


def read_heartbeat(output: str, part: int) -> Heartbeat | None:
    return read_json(_heartbeat_path(output, part), Heartbeat)


def _heartbeat_path(output: str, part: int) -> str:
    return files.join(output, WORK, "heartbeats", f"{part}.json")
