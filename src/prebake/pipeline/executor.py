"""Who calls the builder: processes on this machine, or a Ray cluster."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from prebake.errors import UsageError, require, suggestion
from prebake.files import FileInfo
from prebake.pipeline.build import Builder

EXECUTORS = ("local", "ray")


class Executor(Protocol):
    @property
    def workers(self) -> int:
        """How many calls can run at once. The scheduler keeps twice as many in flight."""

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the builder on some worker. Its exception becomes the future's."""

    def close(self) -> None:
        """End the workers at once, whatever they are doing."""


def check_executor(name: str, workers: int | None) -> None:
    if name not in EXECUTORS:
        raise UsageError(f'There is no executor "{name}". {suggestion(name, EXECUTORS)}')
    if name == "ray":
        require("ray", "ray")
    if workers is not None and workers < 1:
        raise UsageError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")


def start_executor(
    name: str, builder: Builder, workers: int | None, listed: Sequence[Sequence[FileInfo]] = ()
) -> Executor:
    """`listed` holds the files of each source, which workers on other machines must see too."""
    if name == "ray":
        from prebake.pipeline.ray import RayExecutor

        return RayExecutor(builder, workers, listed)
    from prebake.pipeline.processes import ProcessExecutor

    return ProcessExecutor(builder, workers or usable_cores())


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
