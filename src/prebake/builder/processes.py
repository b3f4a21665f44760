"""Workers on this machine: a process for each core, because parsing, templates and encoding hold the GIL.

This module imports little, so that the first worker can start early.
"""

import itertools
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from prebake.errors import PrebakeError
from prebake.runtime.processes import start_module
from prebake.runtime.rank import is_first_rank

CHANNELS = 2  # so many calls can be under way in one process, each on a thread of its own

_started_early: list["WorkerProcess"] = []  # whoever removes one from this list owns it


class WorkerProcess:
    """A process that runs worker.py. Each of its channels serves one caller at a time."""

    def __init__(self) -> None:
        pairs = [socket.socketpair() for _ in range(CHANNELS)]
        with ExitStack() as sockets:
            for ours, theirs in pairs:
                sockets.enter_context(theirs)
                sockets.enter_context(ours).settimeout(None)  # whatever default the user's program has set
            numbers = [theirs.fileno() for _, theirs in pairs]
            self._process = start_module("prebake.builder.worker", *map(str, numbers), pass_fds=numbers)
            self._channels = [ours.makefile("rwb") for ours, _ in pairs]
        self._greeting = b""  # the first call on channel 0 sends it, and calls on the others wait for that

    @classmethod
    def start(cls, builder: bytes) -> "WorkerProcess":
        """The process that `head_start` has started, or else a new one, which is to work with this pickled builder."""
        try:
            process = _started_early.pop()
        except IndexError:
            process = cls()
        process._greeting = builder
        return process

    def call(self, channel: int, call: object) -> Any:
        """Have the process apply a function to its builder, and return the result or raise the error."""
        stream = self._channels[channel]
        try:
            if channel == 0:
                stream.write(self._greeting)
                self._greeting = b""
            pickle.dump(call, stream, pickle.HIGHEST_PROTOCOL)
            stream.flush()
            result, error = pickle.load(stream)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death() from None
        if error:
            raise error
        return result

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Wait for a killed process to go. No call may be under way."""
        self._process.communicate()
        for stream in self._channels:
            with suppress(OSError):
                stream.close()

    def _death(self) -> PrebakeError:
        status = self._process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"stopped with status {status}"
        way_out = (
            "If memory ran out, pass fewer --workers" if status == -signal.SIGKILL else "See what it printed above"
        )
        return PrebakeError(f"A worker {how}.\n{way_out}, and run again; finished shards are kept.")


@contextmanager
def head_start(output: str | os.PathLike[str], executor: str) -> Iterator[None]:
    """Start the first worker now, so that it imports while this process imports and plans.

    It does so only where there will be work: on the first rank, for a local folder that holds no dataset yet.
    """
    path = os.path.expanduser(output)
    new = "://" not in path and not os.path.exists(os.path.join(path, "manifest.json"))
    if not (new and executor == "local" and is_first_rank()):
        yield
        return
    _started_early.append(process := WorkerProcess())
    try:
        yield
    finally:
        with suppress(ValueError):  # an executor has taken it
            _started_early.remove(process)
            process.kill()
            process.close()


class ProcessExecutor:
    """Starts workers as calls come in. Each thread here serves one channel of one worker."""

    def __init__(self, builder: object, workers: int) -> None:
        self.workers = workers
        self._builder = pickle.dumps(builder, pickle.HIGHEST_PROTOCOL)
        # Threads take every worker's first channel before any second one, which only calls that may overlap reach.
        self._single, self._overlapping = (
            ThreadPoolExecutor(workers * channels, "prebake-worker", self._take_channel, (itertools.count(),))
            for channels in (1, CHANNELS)
        )
        self._own = threading.local()
        self._in_use = [threading.Lock() for _ in range(workers * CHANNELS)]
        self._lock = threading.Lock()  # guards the two fields below
        self._processes: dict[int, WorkerProcess] = {}
        self._closed = False

    def submit(self, call: Callable[[Any], Any], overlap: bool = False) -> Future[Any]:
        return (self._overlapping if overlap else self._single).submit(self._call, call)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes.values():
            process.kill()
        for threads in (self._single, self._overlapping):
            threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            process.close()

    def _take_channel(self, numbers: Iterator[int]) -> None:
        self._own.number = next(numbers)

    def _call(self, call: Callable[[Any], Any]) -> Any:
        channel, worker = divmod(self._own.number, self.workers)
        with self._lock:
            if self._closed:
                raise PrebakeError("The run was stopped.")
            if worker not in self._processes:
                self._processes[worker] = WorkerProcess.start(self._builder)
        with self._in_use[self._own.number]:
            return self._processes[worker].call(channel, call)
