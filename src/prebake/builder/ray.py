"""Workers on a Ray cluster. They read the input and write the shards themselves, and send back only counts.

The cluster is the one that the program has joined, the one that RAY_ADDRESS names, or else a new local one. Each node
is checked to see the same inputs and output folder as the driver.
"""

import atexit
import logging
import os
import pickle
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prebake import __version__, files
from prebake.builder.progress import say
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
_SET_ADDRESS = (
    "Set RAY_ADDRESS to the head's HOST:PORT, to ray://HOST:PORT or to auto; or unset it for a local cluster."
)


class RayExecutor:
    """Runs each call as a Ray task: at most `workers` at once, or else as many as the cluster has CPUs."""

    def __init__(self, builder: UnitBuilder, workers: int | None, listed: Sequence[Sequence[FileInfo]]) -> None:
        self._limit = workers
        self._changed = threading.Condition()
        self._running: dict[Future[Any], Any] = {}  # each with its task's reference
        self._closed = False
        with ExitStack() as stack:
            stack.enter_context(connected(workers or usable_cores()))
            if any(files.is_unstored(task.ranges[0].file.url) for task in builder.settings.held_out.tasks):
                # Only this machine can read them, so the workers get the result with their builder.
                builder.held_out = UnitBuilder(builder.settings, builder.folder.url).held_out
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
            from prebake.builder.ray import serve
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
    urls = [url for source in listed for url in _sample(source) if not files.is_unstored(url)]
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


@contextmanager
def connected(local_cpus: int) -> Iterator[None]:
    if ray.is_initialized():
        yield
        return
    address = os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # Ray takes the signal over, and keeps it
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        options = {}
        if address == "local":
            stack.enter_context(_kept_to_this_machine())
            options = {"num_cpus": local_cpus, "num_gpus": 0, "resources": {"TPU": 0}, "include_dashboard": False}
        elif address != "auto":
            _check_address(address)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except Exception as error:  # Ray's own classes, OSError, ValueError and RuntimeError all occur
            what = "start a local Ray cluster" if address == "local" else f"join the Ray cluster at {address}"
            raise PrebakeError(files.redact(f"Cannot {what}: {str(error).strip()}\n{_SET_ADDRESS}")) from None
        yield


def _check_address(address: str) -> None:
    """Fail unless something listens at the address. Ray itself would try a wrong one for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"ray://{address}")
        if url.scheme != "ray" or not url.hostname or not (url.port or "://" in address):
            raise ValueError
        socket.create_connection((url.hostname, url.port or 10001), timeout=20).close()
    except ValueError:
        raise UsageError(f"RAY_ADDRESS cannot be {files.redact(address)}.\n{_SET_ADDRESS}") from None
    except OSError as error:
        cause = error.strerror or error
        raise PrebakeError(f"No Ray cluster answers at {files.redact(address)}: {cause}.\n{_SET_ADDRESS}") from None


def _copy_token(home: Path, other: Path) -> None:
    token, copy = home / ".ray/auth_token", other / ".ray/auth_token"
    with suppress(OSError):
        if token.exists() and not copy.exists():
            copy.parent.mkdir(0o700, exist_ok=True)
            shutil.copy(token, copy)


@cache
def _cluster_home() -> tempfile.TemporaryDirectory[str]:
    """A local cluster's home folder. It stays until the process ends, as it may hold the only copy of Ray's token."""
    folder = tempfile.TemporaryDirectory(prefix="prebake-ray-")
    atexit.register(folder.cleanup)
    return folder


@contextmanager
def _kept_to_this_machine() -> Iterator[None]:
    """A cluster that is started meanwhile uses loopback, reports no usage and asks no cloud's metadata address.

    Only a ray_bootstrap_config.yaml in the home folder stops the last. So the cluster gets a home of its own with that
    file, and with links to all that the user's home holds: workers need its credentials and packages.
    """
    home = _cluster_home().name
    with ExitStack() as stack:
        if not (config := Path(home, "ray_bootstrap_config.yaml")).exists():
            config.write_text("{}\n")
        Path(home, ".ray").mkdir(0o700, exist_ok=True)  # Ray refuses a link here
        with suppress(OSError, RuntimeError):  # no home
            # Ray remembers the token that it makes, and the program's own later clusters look for it in the real home.
            _copy_token(Path.home(), Path(home))
            stack.callback(_copy_token, Path(home), Path.home())
            for entry in Path.home().iterdir():
                with suppress(FileExistsError):
                    Path(home, entry.name).symlink_to(entry)
        variables = {"HOME": home, "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        for name, value in variables.items():
            if name in os.environ:
                stack.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                stack.callback(os.environ.pop, name, None)
            os.environ[name] = value
        # In this process Ray has read the last variable already.
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", getattr(ray_constants, "ENABLE_RAY_CLUSTER", True))
        ray_constants.ENABLE_RAY_CLUSTER = False
        yield
