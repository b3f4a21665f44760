"""This machine's processes: starting one, telling whether one has ended, and how many cores they may use."""

import functools
import math
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

# One core for each worker: the libraries would otherwise each start a thread for every core of the machine.
ONE_THREAD = {
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ARROW_IO_THREADS": "1",
}
# A worker allocates the same large buffers for every unit. Kept and on huge pages, they cost far fewer page faults.
_KEEP_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        f"trim_threshold={2**27}",
        f"mmap_threshold={2**25}",
        f"top_pad={2**23}",
        "hugetlb=1",
        "arena_max=1",
    )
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


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use: in a container, far fewer than the machine shows."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, *(math.ceil(quota) for quota in _cpu_quotas(root))]))


def _cpu_quotas(root: Path) -> list[float]:
    """The limits of this process's control group and of those above it, under cgroup v2 and v1."""
    quotas = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no such level, or "max"
                    quota, period = " ".join((mount / folder / name).read_text() for name in names).split()
                    if int(quota) > 0:
                        quotas.append(int(quota) / int(period))
    return quotas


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
