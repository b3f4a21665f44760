"""A reading process's side of the cache: it asks for pieces, starts the builder, and waits."""

import logging
import os
import pickle
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from msgspec.structs import replace

from prebake import files
from prebake.builder.once import Failure, folder_lease, machine_lease
from prebake.errors import PrebakeError, printable
from prebake.identity import canonical
from prebake.order.windows import Piece
from prebake.runtime.processes import start_module, this_machine
from prebake.streaming.requests import (
    READERS,
    STATUS,
    TOUCH_SECONDS,
    ReaderStatus,
    answer_path,
    failure_path,
    offer_for,
)

WARN_SECONDS = 60.0
STALL_SECONDS = 600.0  # without one finished unit
_LEAVING_SECONDS = 2.0
_DEATHS = 2
_HELPER_SECONDS = 60.0  # a helper that has ended is not started again sooner


class BuilderClient:
    """Each reading process has its own. It hands the `builder_arguments` to any builder that it starts."""

    def __init__(self, cache: str, inputs: str, limit: int | None, builder_arguments: tuple[Any, ...]) -> None:
        self.pid = os.getpid()
        self._cache, self._builder_arguments = cache, builder_arguments
        self._reader = ReaderStatus(this_machine(), self.pid, inputs, limit)
        self._held: dict[str, list[Piece]] = {}  # by source
        self._read: dict[str, Sequence[Piece]] = {}
        self._ahead: dict[str, Sequence[Piece]] = {}
        self._path = files.join(cache, READERS, f"{os.urandom(8).hex()}.json")
        self._written = self._helper_due = 0.0
        self._lock = threading.Lock()  # the file names one wait, so threads take turns
        self._starting, self._serving = folder_lease(cache, "stream-start"), folder_lease(cache, "stream")
        self._helping = machine_lease(cache, "stream")
        weakref.finalize(self, _leave, self.pid, self._path, self._serving.path)

    def keep(self, source: str, pieces: Sequence[Piece]) -> None:
        """These pieces are about to be read, so the next request must not evict them."""
        self._held[source] = list(dict.fromkeys([*self._held.get(source, ()), *pieces]))

    def pass_over(self, source: str) -> None:
        """A source goes on to another window. It keeps the one that was being read, and none that it only counted."""
        self._held[source] = list(self._read.get(source, ()))

    def hold(self, source: str, pieces: Sequence[Piece], ahead: Sequence[Piece]) -> None:
        """Say that these pieces are being read, so that they are kept and those `ahead` are built."""
        with self._lock:
            self._held[source], self._read[source], self._ahead[source] = list(pieces), pieces, ahead
            self._announce(ahead=tuple(chain(*self._ahead.values())))
            if ahead:
                self._start_builder()
                self._start_helper()

    def touch(self) -> None:
        """Say that this reader is still at work."""
        if self._written and time.monotonic() - self._written > TOUCH_SECONDS:
            with self._lock:
                self._announce()
                self._start_helper()

    def await_built(self, pieces: Sequence[Piece]) -> None:
        with self._lock:
            self._announce(awaited=tuple(pieces), wait=self._reader.wait + 1)
            try:
                self._wait()
            finally:
                self._announce(awaited=None)

    def _wait(self) -> None:
        status, deaths, warned = "", 0, False
        progressed = time.monotonic()
        checked = 0.0
        while _text_of(answer_path(self._path)) != str(self._reader.wait):
            failure = Failure.read(failure_path(self._path))
            if failure and failure.stamp == str(self._reader.wait):
                raise failure.error()
            now = time.monotonic()
            if now - checked > 0.5:
                checked = now
                if now - self._written > TOUCH_SECONDS:
                    self._announce()
                if (latest := _text_of(files.join(self._cache, STATUS))) not in ("", status):
                    status, progressed = latest, now
                missing = f"the stream in {files.display(self._cache)}: {status.partition(' ')[2] or 'a builder'}"
                if (deaths := deaths + self._start_builder(restart=deaths < _DEATHS - 1)) >= _DEATHS:
                    raise PrebakeError(
                        f"The stream's builder died twice while building {missing}.\n"
                        "See what it printed. If memory or disk ran out, free some or pass fewer workers."
                    )
                self._start_helper()
                if now - progressed > STALL_SECONDS:
                    raise PrebakeError(
                        f"The stream has waited {STALL_SECONDS:.0f} seconds without progress for {missing}.\n"
                        "Check that this input can be read and that the transform ends, then resume."
                    )
                if now - progressed > WARN_SECONDS and not warned:
                    warned = True
                    logging.getLogger("prebake").warning("Still waiting for %s.", printable(missing))
            time.sleep(0.02)

    def _announce(self, **changes: Any) -> None:
        self._reader = replace(self._reader, held=tuple(chain(*list(self._held.values()))), **changes)
        self._written = time.monotonic()
        files.write(self._path, [canonical(self._reader)])

    def _start_builder(self, *, restart: bool = True) -> bool:
        """Start a builder unless one is running, and return whether the last one died."""
        if not self._starting.take():  # of many ranks, one looks and starts
            return False
        try:
            if not self._serving.take():
                return False
            self._serving.release()
            died = files.exists(files.join(self._cache, STATUS))
            if died and not restart:
                return True
            if died:
                logging.getLogger("prebake").warning("The stream's builder has died; starting another.")
            arguments = pickle.dumps((self._cache, *self._builder_arguments))
            # Until it ends in good order, the new builder counts as having died.
            files.write(files.join(self._cache, STATUS), [b"0 the builder's start"])
            _spawn(arguments, "leader")
            return died
        finally:
            self._starting.release()

    def _start_helper(self) -> None:
        """If the builder runs on another machine, lend it this machine's cores, unless another rank has."""
        if time.monotonic() < self._helper_due or not offer_for(self._cache, self._reader.inputs):
            return
        if self._starting.take():
            try:
                if self._helping.is_free():
                    self._helper_due = time.monotonic() + _HELPER_SECONDS
                    _spawn(pickle.dumps((self._cache, *self._builder_arguments)), "helper")
            finally:
                self._starting.release()


def _text_of(path: str) -> str:
    try:
        return files.read(path).decode(errors="replace")
    except FileNotFoundError:
        return ""


def _spawn(arguments: bytes, role: str) -> None:
    """Start a builder or a helper, and wait until it holds its lease or has ended."""
    ours, theirs = os.pipe()
    with open(ours, "rb", buffering=0) as signal:
        try:
            process = start_module("prebake.streaming.builder", str(theirs), role, pass_fds=[theirs])
        finally:
            os.close(theirs)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(arguments)
        threading.Thread(target=process.wait, daemon=True).start()  # a zombie would seem to hold the lease
        signal.read(1)  # not to its end: a process forked meanwhile keeps the pipe open


def _leave(pid: int, path: str, lease: str) -> None:
    """Remove a reader's files. The last reader waits for the builder to end, so that the cache can be deleted."""
    if os.getpid() != pid:  # a forked copy
        return
    with suppress(PrebakeError):
        files.remove(path)
        files.remove(failure_path(path))
        files.remove(answer_path(path))
        patience = time.monotonic() + _LEAVING_SECONDS
        while files.exists(lease) and not files.names(os.path.dirname(path)) and time.monotonic() < patience:
            time.sleep(0.01)
