"""The background builder of a cache: builds the pieces that readers wait for, then those they will want next."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from prebake import files
from prebake.builder.inputs import Inputs
from prebake.builder.once import Failure, folder_lease, machine_lease
from prebake.builder.output import remove_temporary_files
from prebake.builder.plan import Plan
from prebake.builder.prepare import Build
from prebake.builder.queue import TaskQueue
from prebake.builder.unit import UnitBuilder
from prebake.errors import StorageError
from prebake.order.windows import Piece
from prebake.runtime.lease import Lease, release_all
from prebake.streaming.builder.fill import PieceBuilder
from prebake.streaming.builder.sharing import Offers, help_leader
from prebake.streaming.builder.space import Space
from prebake.streaming.requests import STATUS, ReaderRegistry, ReaderStatus, answer_path, failure_path, trusted

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 2.0  # for readers that are behind, before their shards are evicted


class StreamBuilder:
    """Serves the readers whose inputs have this `key`.

    The main thread watches the readers, and at most one other thread builds. That one only reads `_readers`, which is
    replaced and never changed.
    """

    def __init__(self, cache: str, inputs: Inputs, plan: Plan, key: str, workers: int | None) -> None:
        self._cache, self._inputs, self._plan, self._key, self._workers = cache, inputs, plan, key, workers
        self._running = ExitStack()
        self._offers = Offers(cache, key)
        self._piece_builder: PieceBuilder | None = None
        self._readers: dict[str, ReaderStatus] = {}
        self._tried: set[Piece] = set()  # of those ahead: built, or put off until a reader moves on
        self._answered: set[tuple[str, int]] = set()
        self._reports = 0

    def serve(self, lease: Lease) -> None:
        """Build for as long as there are readers. That runs in a thread, so that it cannot outlast them."""
        registry, building = ReaderRegistry(self._cache), None
        files.write(files.join(self._cache, STATUS), [b"0 its start"])
        while not lease.lost:
            everyone = registry.present()
            readers = {path: reader for path, reader in everyone.items() if reader.inputs == self._key}
            if not readers:
                break
            if [reader.held for reader in readers.values()] != [reader.held for reader in self._readers.values()]:
                self._tried = set()
            self._readers = readers
            self._offers.invite(readers.values())
            if not (building and building.is_alive()):
                waiting, others = self._waiting(), [reader for path, reader in everyone.items() if path not in readers]
                if not waiting and any(reader.awaited is not None for reader in others):
                    break  # a stream of other inputs needs a builder of its own
                ahead = [piece for reader in readers.values() for piece in reader.ahead if piece not in self._tried]
                if waiting or ahead:
                    work = partial(self._answer, waiting) if waiting else partial(self._build_ahead, ahead)
                    (building := threading.Thread(target=work, daemon=True)).start()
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
        readers = ((path, reader) for path, reader in self._readers.items() if reader.awaited is not None)
        return {path: reader for path, reader in readers if (path, reader.wait) not in self._answered}

    def _answer(self, waiting: dict[str, ReaderStatus]) -> None:
        """Build what the first of these readers waits for, and tell all who asked for the same how that went."""
        pieces = next(iter(waiting.values())).awaited or ()
        askers = {path: reader for path, reader in waiting.items() if reader.awaited == pieces}
        try:
            if pieces:
                self._build(pieces, list(askers.values()))
            else:
                self._finish_dataset()
            for path, reader in askers.items():
                files.write(answer_path(path), [str(reader.wait).encode()])
        except Exception as error:
            self._stop_workers()
            for path, reader in askers.items():
                Failure.write(failure_path(path), str(reader.wait), error)
        self._answered.update((path, reader.wait) for path, reader in askers.items())

    def _build(self, pieces: Sequence[Piece], askers: list[ReaderStatus]) -> None:
        builder, patience = self._start_workers(), time.monotonic() + _GRACE_SECONDS
        while (space := self._space(builder, askers[:1])) and time.monotonic() < patience and space.holds_back():
            if space.spare() >= builder.expected_size([piece for piece in pieces if builder.units(piece) is None]):
                break
            time.sleep(_POLL_SECONDS)
        builder.build(pieces, space, lambda: True)

    def _build_ahead(self, pieces: Sequence[Piece]) -> None:
        """What does not fit is left. An error is met again, and told, when a reader comes to wait for its piece."""
        self._tried.update(pieces)
        try:
            builder = self._start_workers()
            unbuilt = [piece for piece in dict.fromkeys(pieces) if builder.units(piece) is None]
            space = self._space(builder, list(self._readers.values())) if unbuilt else None
            if not space or space.spare() >= builder.expected_size(unbuilt):
                builder.build(unbuilt, space, lambda: not self._waiting())
        except Exception:
            self._stop_workers()

    def _start_workers(self) -> PieceBuilder:
        if not self._piece_builder:
            builder = UnitBuilder(trusted(self._cache, self._plan.settings), self._cache)
            queue = self._running.enter_context(TaskQueue(builder, "local", self._workers))
            self._piece_builder = PieceBuilder(self._plan, queue, self._report, self._offers)
        return self._piece_builder

    def _stop_workers(self) -> None:
        self._running.close()
        self._piece_builder = None

    def _space(self, builder: PieceBuilder, spared: list[ReaderStatus]) -> Space | None:
        """The cache's room, or None if it has no limit. What the `spared` readers hold is never evicted."""
        readers = list(self._readers.values())
        if not (limits := [reader.limit for reader in readers if reader.limit]):
            return None

        def paths(pieces: Iterable[Piece]) -> list[str]:
            return [path for piece in set(pieces) for path in builder.paths(piece)]

        needed = paths(piece for reader in spared for piece in (*reader.held, *(reader.awaited or ())))
        held = paths(piece for reader in readers for piece in (*reader.held, *reader.ahead))
        return Space(self._cache, min(limits), needed, held)

    def _finish_dataset(self) -> None:
        """Once every task has been built, the cache becomes a dataset."""
        self._report("the manifest")
        planned = partial(Plan, trusted(self._cache, self._plan.settings), self._plan.tasks)
        Build(self._inputs, planned, self._cache, "local", self._workers, keep_other=True).run()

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
            release_all()
    os._exit(0)  # the workers follow when their pipes close


if __name__ == "__main__":
    main()
