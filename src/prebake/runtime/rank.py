"""Which of how many ranks a launcher has made this process."""

import os
from collections.abc import Callable
from numbers import Integral

from prebake.errors import UsageError

# Innermost first: torchrun started by srun or mpirun inherits their variables.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def launched_rank() -> tuple[int, int]:
    """The rank and the world size, by the launcher's variables. A process without any is rank 0 of 1."""
    for names in _LAUNCHERS[:-1] if _alone_in_slurm() else _LAUNCHERS:
        rank, size = (os.environ.get(name) for name in names)
        if rank and size:
            try:
                return int(rank), int(size)
            except ValueError:
                raise UsageError(
                    f"{names[0]} is {rank!r} and {names[1]} is {size!r}, but both must be numbers.\n"
                    "Correct them, or pass rank and world_size."
                ) from None
    return 0, 1


def checked_rank(
    rank: int | None, world_size: int | None, detect: Callable[[], tuple[int, int]] = launched_rank
) -> tuple[int, int]:
    """The rank and the world size as they are given, or else as they are detected."""
    if rank is None and world_size is None:
        rank, world_size = detect()
    elif rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        raise UsageError("Pass both rank and world_size, or neither.")
    if not isinstance(world_size, Integral) or isinstance(world_size, bool) or world_size < 1:
        raise UsageError(f"world_size cannot be {world_size!r}. Give a whole number above 0.")
    if rank not in range(world_size):
        raise UsageError(f"The rank is {rank!r}, but a world_size of {world_size} has ranks 0 to {world_size - 1}.")
    return int(rank), int(world_size)


def _alone_in_slurm() -> bool:
    """Whether this runs alone in a batch script or the shell of `srun --pty`, which see the whole job's variables."""
    if os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ:
        return True
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:  # the tasks of an srun in that shell inherit its variables, but not its terminal
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def is_first_rank() -> bool:
    """Whether to print what every rank of a job has to say alike."""
    return next((os.environ[name] for name, _ in _LAUNCHERS if name in os.environ), "0") == "0"
