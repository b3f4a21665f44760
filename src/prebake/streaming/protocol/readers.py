"""Each reading process keeps a file in the cache that tells the builder where it is."""

import time
from contextlib import suppress

import msgspec

from prebake import files
from prebake.runtime.liveness import has_ended
from prebake.streaming.protocol.pools import READERS, PoolName, Stream

TOUCH_SECONDS = 5.0
IDLE_SECONDS = 300.0  # a reader that reads nothing for this long counts as gone, until it reads again


class ReaderStatus(msgspec.Struct, frozen=True):
    """What a reader's file holds."""

    machine: str
    pid: int
    stream: Stream
    limit: int | None  # of the cache
    held: tuple[PoolName, ...] = ()  # the pool that it is reading, in each strand
    awaited: PoolName | None = None
    wait: int = 0  # counts its waits, so that an error answers one of them only
    also_awaited: tuple[PoolName, ...] = ()  # it needs these too before it can go on, so they are built in one go


def failure_path(reader_path: str) -> str:
    return reader_path.removesuffix(".json") + ".failed"


class ReaderRegistry:
    """The builder's view of the readers."""

    def __init__(self, cache: str) -> None:
        self._folder = files.join(cache, READERS)
        self._seen: dict[str, tuple[str, float, ReaderStatus]] = {}

    def present(self) -> dict[str, ReaderStatus]:
        """The live readers, by the paths of their files. Idleness is timed here, since machines' clocks differ."""
        seen = {}
        for name in sorted(files.names(self._folder)):
            path = files.join(self._folder, name)
            with suppress(FileNotFoundError, msgspec.DecodeError):
                if name.endswith(".json"):
                    stamp, known = files.stat(path).stamp, self._seen.get(path)
                    if known is None or known[0] != stamp:
                        known = stamp, time.monotonic(), msgspec.json.decode(files.read(path), type=ReaderStatus)
                    _, since, reader = known
                    if time.monotonic() - since > IDLE_SECONDS or has_ended(reader.machine, reader.pid):
                        files.remove(path)
                        files.remove(failure_path(path))
                    else:
                        seen[path] = known
        self._seen = seen
        return {path: reader for path, (_, _, reader) in seen.items()}
