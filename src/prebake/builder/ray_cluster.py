"""Reach a Ray cluster: the one that the program has joined, the one that RAY_ADDRESS names, or a new local one."""

import atexit
import logging
import os
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants

from prebake import files
from prebake.errors import PrebakeError, UsageError

_WAY_OUT = "Set RAY_ADDRESS to the head's HOST:PORT, to ray://HOST:PORT or to auto; or unset it for a local cluster."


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
            raise PrebakeError(files.redact(f"Cannot {what}: {str(error).strip()}\n{_WAY_OUT}")) from None
        yield


def _check_address(address: str) -> None:
    """Fail unless something listens at the address. Ray itself would try a wrong one for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"ray://{address}")
        if url.scheme != "ray" or not url.hostname or not (url.port or "://" in address):
            raise ValueError
        socket.create_connection((url.hostname, url.port or 10001), timeout=20).close()
    except ValueError:
        raise UsageError(f"RAY_ADDRESS cannot be {files.redact(address)}.\n{_WAY_OUT}") from None
    except OSError as error:
        cause = error.strerror or error
        raise PrebakeError(f"No Ray cluster answers at {files.redact(address)}: {cause}.\n{_WAY_OUT}") from None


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
