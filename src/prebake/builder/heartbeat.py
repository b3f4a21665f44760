"""A build's signs of life, for followers that can only read its folder. Each part has a file of its own."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from prebake import files
from prebake.builder.failure import Failure
from prebake.builder.parts import Part
from prebake.errors import PrebakeError, StorageError
from prebake.identity import canonical
from prebake.runtime.lease import Lease
from prebake.store.folder import WORK
from prebake.store.sealed import read_json

BEAT_SECONDS = 10.0


class Heartbeat(msgspec.Struct, frozen=True):
    """What a part writes every few seconds. It holds no time, since machines' clocks differ: `beat` changes."""

    parts: int
    beat: str
    failure: Failure | None = None


@contextmanager
def beating(output: str, part: Part, lease: Lease | None) -> Iterator[None]:
    """Show that this part is at work, and leave its error behind if it fails while it still has its `lease`."""
    path, ended = _path(output, part.number), threading.Event()

    def write(failure: Failure | None = None) -> None:
        with suppress(StorageError):  # the build meets the same fault, and reports it
            files.write(path, [canonical(Heartbeat(part.of, os.urandom(8).hex(), failure))])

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
