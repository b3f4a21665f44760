"""Which of how many ranks this process is."""

import os

import torch.distributed

from prebake.errors import UsageError
from prebake.recipe.values import positive_integer

# Innermost first: torchrun started by srun or mpirun inherits their variables.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """As given, or else from the process group, or else from the launcher's variables."""
    if rank is None and world_size is None:
        rank, world_size = _from_surroundings()
    elif rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        raise UsageError("Pass both rank and world_size, or neither.")
    world_size = positive_integer(world_size, "world_size")
    if rank not in range(world_size):
        raise UsageError(f"The rank is {rank!r}, but a world_size of {world_size} has ranks 0 to {world_size - 1}.")
    return int(rank), world_size


def _from_surroundings() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    # An sbatch script sees the whole job's variables, but what it runs without srun is alone.
    batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    for names in _LAUNCHERS[:-1] if batch_script else _LAUNCHERS:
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
