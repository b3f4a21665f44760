"""Workers on a Ray cluster. They read the input and write the shards themselves, and send back only counts."""

import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prebake import __version__, files
from prebake.builder.progress import say
from prebake.builder.ray_cluster import connected
from prebake.builder.unit import UnitBuilder
from prebake.builder.worker import attempt
from prebake.errors import PrebakeError, StorageError, UsageError
from prebake.files import FileInfo
from prebake.identity import checksum_of
from prebake.runtime.processes import ONE_THREAD, usable_cores
from prebake.store.folder import WORK

_RETRIES = 5  # of a task whose worker or node was lost; a shard is written whole or not at all, so they are safe
_RECOUNT_EVERY = 5.0  # seconds
_INSTALL = "Install the same prebake on every node, or name it in the job's runtime_env."

_builders: dict[str, UnitBuilder] = {}  # on a worker: the one of the present run, with its loaded tokenizer
_MOUNT = "Mount it at the same path on every node, or use a bucket and give every node its credentials."
_EDGE = 4096  # bytes that are compared at each end of a file


class RayExecutor:
    """Runs each call as a Ray task: at most `workers` at once, or else as many as the cluster has CPUs."""

    def __init__(self, builder: UnitBuilder, workers: int | None, listed: Sequence[Sequence[FileInfo]]) -> None:
        self._limit = workers
        self._changed = threading.Condition()
        self._running: dict[Future[Any], Any] = {}  # each with its task's reference
        self._closed = False
        with ExitStack() as stack:
            stack.enter_context(connected(workers or usable_cores()))
            view = stack.enter_context(own_view(builder.folder.url, listed))
            # Inside a list, a reference is not fetched anew for every task.
            self._run = [ray.put(pickle.dumps((builder, view), pickle.HIGHEST_PROTOCOL))]
            self._task = _remote_function()
            self._cpus, self._counted = _cluster_cpus(), time.monotonic()
            stack.callback(self._cancel)
            self._check_nodes()
            self._stack = stack.pop_all()

    @property
    def workers(self) -> int:
        if not self._limit and time.monotonic() - self._counted > _RECOUNT_EVERY:
            self._cpus, self._counted = _cluster_cpus(), time.monotonic()
        return self._limit or max(1, self._cpus)

    def submit(self, call: Callable[[Any], Any], overlap: bool = False) -> Future[Any]:
        return self._submit(self._task, call, self._limit)

    def close(self) -> None:
        self._stack.close()

    def _submit(self, task: Any, call: Callable[[Any], Any] | None, limit: int | None) -> Future[Any]:
        future: Future[Any] = Future()
        with self._changed:
            # Ray would run all that it is given, on however many CPUs.
            self._changed.wait_for(lambda: self._closed or not limit or len(self._running) < limit)
            if self._closed:
                raise PrebakeError("The run was stopped.")
            self._running[future] = None
        reference = self._running[future] = task.remote(self._run, pickle.dumps(call))
        reference.future().add_done_callback(partial(self._ended, future))
        return future

    def _ended(self, future: Future[Any], ended: Future[Any]) -> None:
        with self._changed:
            del self._running[future]
            self._changed.notify_all()
        with suppress(InvalidStateError):  # cancelled
            try:
                future.set_result(_opened(ended))
            except Exception as error:
                future.set_exception(error)

    def _check_nodes(self) -> None:
        """Fail now if a node lacks prebake or the files. Nodes that join later are checked by their first task."""
        nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            say("The Ray cluster has no CPUs now. Waiting for a node that has.")
        # Soft, so that a node which dies just now does not end the run.
        places = (NodeAffinitySchedulingStrategy(node, soft=True) for node in nodes)
        tasks = (self._task.options(num_cpus=0, scheduling_strategy=place) for place in places)
        for check in [self._submit(task, None, None) for task in tasks]:
            check.result()

    def _cancel(self) -> None:
        with self._changed:
            self._closed = True
            running = dict(self._running)
            self._changed.notify_all()
        for future, reference in running.items():
            future.cancel()
            if reference is not None:
                ray.cancel(reference, force=True)


def _cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def _opened(ended: Future[Any]) -> Any:
    """A task's result, or its error as the worker raised it."""
    try:
        reply = ended.result()
    except ray.exceptions.RayError as error:
        raise PrebakeError(
            f"Ray could not run a task: {str(error).strip()}\n"
            "Check the cluster's nodes and their memory, and run again; finished shards are kept."
        ) from None
    if isinstance(reply, str):
        raise UsageError(f"{reply}.\n{_INSTALL}")
    result, failure = pickle.loads(reply)
    if failure:
        raise failure
    return result


def _remote_function() -> Any:
    expected = __version__

    # A local function travels as code, and takes only plain values: it runs even where prebake is missing.
    def prebake_task(run: list[Any], call: bytes) -> bytes | str:
        node = f"The Ray node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
        try:
            import prebake

            if prebake.__version__ != expected:
                return f"{node} has prebake {prebake.__version__}, and the driver has {expected}"
        except (ImportError, AttributeError) as error:
            return f"{node} cannot import prebake: {error}"
        return serve(node, run[0], call)

    return ray.remote(num_cpus=1, max_retries=_RETRIES, runtime_env={"env_vars": ONE_THREAD})(prebake_task)


def serve(node: str, run: Any, call: bytes) -> bytes:
    """On a worker: make a pickled call to the run's builder. If it is None, only check that this node could."""
    if run.hex() not in _builders:
        builder, view = pickle.loads(ray.get(run))
        checked = attempt(view.check, node)
        if checked[1]:
            return pickle.dumps(checked)
        _builders.clear()
        _builders[run.hex()] = builder
    with redirect_stdout(sys.stderr):  # what a transform prints must not mix with results
        method = pickle.loads(call)
        return pickle.dumps(attempt(method, _builders[run.hex()]) if method else (None, None))


@dataclass(frozen=True)
class View:
    """What the driver sees, for another machine to compare."""

    output: str
    marker: str  # a file in the output that only this run can have written
    inputs: dict[str, str]  # a sample of the files, and how each looks

    def check(self, node: str) -> None:
        """Raise a StorageError that names `node` unless this process sees the same."""
        for url, expected in self.inputs.items():
            with _reported(node, f"cannot read the input {files.redact(url)}"):
                found = _look_at(url)
            if found != expected:
                raise StorageError(
                    f"{node} has another file than the driver at {files.redact(url)}: "
                    f"its size, time or content differs.\n{_MOUNT}"
                )
        with _reported(node, f"does not see the driver's output folder {files.redact(self.output)}"):
            files.read(self.marker)
        with _reported(node, f"cannot write to {files.redact(self.output)}"):
            files.write(reply := f"{self.marker}-{os.urandom(8).hex()}", [b"\n"])
            files.remove(reply)


@contextmanager
def own_view(output: str, listed: Sequence[Sequence[FileInfo]]) -> Iterator[View]:
    """This machine's view, which others can check until the block ends. `listed` holds each source's files."""
    urls = [url for source in listed for url in _sample(source)]
    with _reported("The driver", "lost an input"):
        inputs = {url: _look_at(url) for url in urls}
    marker = files.join(output, WORK, f"view-{os.urandom(8).hex()}")
    files.write(marker, [b"\n"])
    try:
        yield View(output, marker, inputs)
    finally:
        with suppress(StorageError):
            files.remove(marker)


def _sample(listed: Sequence[FileInfo]) -> list[str]:
    """Files from all over a source. Mounts go by folder, and a bucket is the same from everywhere."""
    local = [file.url for file in listed if not files.is_remote(file.url)]
    by_folder = {os.path.dirname(url): url for url in local}
    # A file of a commit on the hub cannot differ, and looking at it would cost every worker an API call.
    remote = (file.url for file in listed if files.is_remote(file.url) and not files.is_fixed(file.url))
    by_bucket = {url.split("/")[2]: url for url in remote}
    groups = (local, list(by_folder.values()), list(by_bucket.values()))
    return [url for urls in groups for url in urls[:: len(urls) // 32 + 1]]


def _look_at(url: str) -> str:
    file = files.stat(url)
    if files.is_remote(url):
        return f"{file.size} {file.stamp}"
    # Not the stamp: inodes differ between the mounts of some shared file systems.
    edges = files.read(url, 0, _EDGE) + files.read(url, max(0, file.size - _EDGE))
    return f"{file.size} {int(os.path.getmtime(url))} {checksum_of(edges)}"


@contextmanager
def _reported(node: str, problem: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise StorageError(f"{node} {problem}.\n{_MOUNT}") from None
    except PrebakeError as error:
        raise StorageError(f"{node} {problem}.\n{error}") from None
