"""Workers on this machine, one for each core.

Each is a process, because parsing and templates hold the GIL. Where the work is mostly encoding, which does not,
two are threads of one process: they load the engines once, side by side, and hold them once.
"""

import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from prebake.builder.executors.base import Call, T
from prebake.builder.processes import CHANNELS, WorkerProcess
from prebake.builder.unit import UnitBuilder
from prebake.errors import PrebakeError


class ProcessExecutor:
    """Starts workers as calls come in, each served by a thread of its own."""

    def __init__(self, builder: UnitBuilder, workers: int) -> None:
        self.workers = workers
        self._builder = pickle.dumps(builder, pickle.HIGHEST_PROTOCOL)
        self._per_process = CHANNELS if builder.settings.mostly_encoding else 1
        self._threads = ThreadPoolExecutor(workers, "prebake-worker")
        self._own = threading.local()
        self._lock = threading.Lock()  # guards the three fields below
        self._processes: list[WorkerProcess] = []
        self._started = 0  # workers
        self._closed = False

    def submit(self, call: Call[T]) -> Future[T]:
        return self._threads.submit(self._call, call)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()

    def _call(self, call: Call[Any]) -> Any:
        if not hasattr(self._own, "worker"):
            self._own.worker = self._start_worker()
        process, channel = self._own.worker
        return process.call(channel, call)

    def _start_worker(self) -> tuple[WorkerProcess, int]:
        with self._lock:
            if self._closed:
                raise PrebakeError("The run was stopped.")
            channel = self._started % self._per_process
            if channel == 0:
                self._processes.append(WorkerProcess.start(self._builder))
            self._started += 1
            return self._processes[-1], channel
