"""How a build tells the processes that wait for it, through files, that it is alive or why it failed."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from prebake import files
from prebake.errors import DataError, PrebakeError, StorageError, UsageError, printable
from prebake.identity import canonical
from prebake.runtime.lease import Lease
from prebake.store.folder import WORK
from prebake.store.sealed import read_json

_KINDS = {kind.__name__: kind for kind in (UsageError, DataError, StorageError)}
BEAT_SECONDS = 10.0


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
    path, ended = _path(output, part), threading.Event()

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
    return read_json(_path(output, part), Heartbeat)


def _path(output: str, part: int) -> str:
    return files.join(output, WORK, "heartbeats", f"{part}.json")
