"""Whether another process is still running."""

import functools
import os
import socket
from contextlib import suppress
from pathlib import Path


@functools.cache
def this_machine() -> str:
    """A name that is equal for processes that can see each other's ids. Those in two containers cannot."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def has_ended(machine: str, pid: int) -> bool:
    """Whether a process has certainly ended. Of one on another machine, that is never known."""
    if machine != this_machine():
        return False
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].startswith(b" Z")  # a zombie
    except OSError as error:
        return isinstance(error, ProcessLookupError)
