"""Where workers run: in processes on this machine, or on a Ray cluster."""

from collections.abc import Sequence

from prebake.builder.executors.base import Executor
from prebake.builder.unit import UnitBuilder
from prebake.errors import UsageError, require, suggestion
from prebake.files import FileInfo
from prebake.runtime.cores import usable_cores

EXECUTORS = ("local", "ray")


def check_executor(name: str, workers: int | None) -> None:
    if name not in EXECUTORS:
        raise UsageError(f'There is no executor "{name}". {suggestion(name, EXECUTORS)}')
    if name == "ray":
        require("ray", "ray")
    if workers is not None and workers < 1:
        raise UsageError(f"workers is {workers}. Give 1 or more, or leave it out to use every core.")


def start_executor(
    name: str, builder: UnitBuilder, workers: int | None, listed: Sequence[Sequence[FileInfo]] = ()
) -> Executor:
    if name == "ray":
        from prebake.builder.executors.ray import RayExecutor

        return RayExecutor(builder, workers, listed)
    from prebake.builder.executors.local import ProcessExecutor

    return ProcessExecutor(builder, workers or usable_cores())
