"""The files in the cache through which a stream's readers, its builder and that one's helpers speak."""

import time
from contextlib import suppress

import msgspec

from prebake import files
from prebake.builder.plan import BuildSettings
from prebake.identity import key_of
from prebake.order.windows import Piece
from prebake.runtime.processes import has_ended, this_machine
from prebake.store.folder import WORK
from prebake.store.sealed import read_json

READERS = f"{WORK}/readers"
STATUS = f"{WORK}/stream-status"  # what the builder is waiting for; left behind only if it dies
OFFER = f"{WORK}/stream-offer.json"
TOUCH_SECONDS = 5.0
IDLE_SECONDS = 300.0  # a reader that reads nothing for this long counts as gone, until it reads again


class ReaderStatus(msgspec.Struct, frozen=True):
    """What a reader's file holds. Its pieces number their tasks through the whole plan."""

    machine: str
    pid: int
    inputs: str  # stands for the tasks, their stamps and the tokenizing settings
    limit: int | None  # of the cache
    held: tuple[Piece, ...] = ()  # those that it is reading
    ahead: tuple[Piece, ...] = ()  # those that it will want next
    awaited: tuple[Piece, ...] | None = None  # an empty tuple asks for the manifest
    wait: int = 0  # counts its waits, so that an answer belongs to one of them only


def failure_path(reader_path: str) -> str:
    return reader_path.removesuffix(".json") + ".failed"


def answer_path(reader_path: str) -> str:
    return reader_path.removesuffix(".json") + ".answered"


def distrust_path(cache: str, settings: BuildSettings) -> str:
    """A file that exists once the fast engine has been caught. Then only the reference engine's shards count."""
    return files.join(cache, WORK, f"distrusted-{key_of(settings.source_keys)}")


def trusted(cache: str, settings: BuildSettings) -> BuildSettings:
    return settings.with_reference_engine() if files.exists(distrust_path(cache, settings)) else settings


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
                        files.remove(answer_path(path))
                    else:
                        seen[path] = known
        self._seen = seen
        return {path: reader for path, (_, _, reader) in seen.items()}


class Offer(msgspec.Struct, frozen=True):
    """A file that exists while the builder has readers on other machines. It lists the tasks that they may build."""

    machine: str  # the builder's
    inputs: str  # as in a ReaderStatus
    claims: str = ""  # the key under which these tasks are claimed
    tasks: tuple[int, ...] = ()


def offer_for(cache: str, inputs: str) -> Offer | None:
    """The offer of a builder on another machine, if it is about these inputs."""
    offer = read_json(files.join(cache, OFFER), Offer)
    return offer if offer and offer.inputs == inputs and offer.machine != this_machine() else None
