"""Workers on this machine. They are processes because parsing and templates hold the GIL."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from prebake.errors import PrebakeError
from prebake.pipeline.build import Builder

# One core for each worker: the libraries would otherwise each start a thread for every core of the machine.
ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "FASTOKENS_BPE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_IO_THREADS": "1",
}
# A worker allocates the same large buffers for every unit. Kept and on huge pages, they cost far fewer page faults.
_KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (f"trim_threshold={2**27}", f"mmap_threshold={2**25}", f"top_pad={2**23}", "hugetlb=1")
)


def start_module(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Run one of our modules in a new interpreter that finds what this one finds.

    A fork would inherit locks and clients, and `multiprocessing` would run the user's script again.
    """
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {"GLIBC_TUNABLES": _KEEP_MEMORY, **os.environ, **ONE_THREAD, "PYTHONPATH": path}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=2,  # what a transform prints must not mix with results
        start_new_session=True,  # Ctrl-C is for the parent to handle
        **options,
    )


class ProcessExecutor:
    """Starts workers as calls come in, each served by a thread of its own."""

    def __init__(self, builder: Builder, workers: int) -> None:
        self.workers = workers
        self._builder = pickle.dumps(builder, pickle.HIGHEST_PROTOCOL)
        self._threads = ThreadPoolExecutor(workers, "prebake-worker")
        self._own = threading.local()
        self._lock = threading.Lock()
        self._started: list[_Worker] = []
        self._closed = False

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        return self._threads.submit(self._call, method, arguments)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._started:
            worker.process.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._started:
            worker.close()

    def _call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        if not hasattr(self._own, "worker"):
            with self._lock:
                if self._closed:
                    raise PrebakeError("The run was stopped.")
                self._own.worker = _Worker(self._builder)
                self._started.append(self._own.worker)
        return self._own.worker.call(method, arguments)


class _Worker:
    def __init__(self, builder: bytes) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(None)  # whatever default the user's program has set
            self.process = start_module("prebake.pipeline.worker", str(theirs.fileno()), pass_fds=[theirs.fileno()])
            self._channel = ours.makefile("rwb")
        self._greeting = builder

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        try:
            self._channel.write(self._greeting)
            self._greeting = b""
            pickle.dump((method, arguments), self._channel, pickle.HIGHEST_PROTOCOL)
            self._channel.flush()
            result, error = pickle.load(self._channel)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death() from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.communicate()
        with suppress(OSError):
            self._channel.close()

    def _death(self) -> PrebakeError:
        status = self.process.wait()
        how = f"was ended by signal {-status}" if status < 0 else f"stopped with status {status}"
        way_out = (
            "If memory ran out, pass fewer --workers" if status == -signal.SIGKILL else "See what it printed above"
        )
        return PrebakeError(f"A worker {how}.\n{way_out}, and run again; finished shards are kept.")
