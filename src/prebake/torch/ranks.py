"""Which replica of the model this process belongs to. All the ranks of one replica must read the same rows."""

import re
from typing import Any

import torch.distributed as dist

from prebake.errors import UsageError
from prebake.runtime.rank import checked_rank, launched_rank

# The words in the names of a mesh's dimensions, such as dp_shard or tensor_parallel.
_DATA_WORDS = {"dp", "ddp", "fsdp", "hsdp", "data", "batch", "replicate", "replica", "shard"}
_MODEL_WORDS = {"tp", "cp", "sp", "pp", "tensor", "context", "sequence", "pipeline", "model"}
_WAY_OUT = (
    'Pass the data-parallel dimensions as mesh=, as in mesh=mesh["dp"], or pass that group\'s rank and world_size.'
)


def find_rank(
    rank: int | None = None, world_size: int | None = None, mesh: Any = None, model: Any = None
) -> tuple[int, int]:
    """The data-parallel rank and size: as given, or from a mesh, the process group or the launcher's variables."""
    if mesh is not None:
        if rank is not None or world_size is not None:
            raise UsageError("Pass mesh, or else rank and world_size, but not both.")
        if not hasattr(mesh, "mesh_dim_names"):
            raise UsageError(f"mesh must be a DeviceMesh, not a {type(mesh).__name__}.")
        return _place_in(mesh, unnamed_is_data=mesh.ndim == 1)
    return checked_rank(rank, world_size, lambda: _from_surroundings(model))


def _from_surroundings(model: Any) -> tuple[int, int]:
    if not (dist.is_available() and dist.is_initialized()):
        return launched_rank()
    modules = list(model.modules()) if model is not None else []
    if group := next((vars(m)["data_parallel_group"] for m in modules if vars(m).get("data_parallel_group")), None):
        return dist.get_rank(group), dist.get_world_size(group)  # of a DeepSpeed engine
    if (mesh := _mesh_of(modules)) is not None:
        sharded = any(hasattr(module, "reshard") for module in modules)  # by FSDP, whose own mesh needs no names
        place = _place_in(mesh, unnamed_is_data=sharded and not mesh.mesh_dim_names)
        if any(map(_divides_the_model, mesh.mesh_dim_names or ())) or not sharded:
            return place
    for group in dist.distributed_c10d._world.pg_map:  # noqa: SLF001  (torch lists its groups nowhere else)
        if group.size() > 1 and group.group_desc.startswith("mesh_") and _divides_the_model(group.group_desc):
            raise UsageError(
                f"This process has a device mesh with the dimension {group.group_desc.removeprefix('mesh_')!r}, whose "
                f"ranks must all read the same rows.\n{_WAY_OUT}"
            )
    return dist.get_rank(), dist.get_world_size()


def _mesh_of(modules: list[Any]) -> Any:
    """The whole mesh over which a model's parameters are divided, or None."""
    for module in modules:
        meshes = (getattr(parameter, "device_mesh", None) for parameter in module.parameters(recurse=False))
        if (mesh := vars(module).get("_device_mesh") or next(filter(None, meshes), None)) is not None:
            whole = getattr(mesh, "_root_mesh", None) or mesh
            if whole.size() != dist.get_world_size():
                raise UsageError(
                    f"The model is divided over {whole.size()} of {dist.get_world_size()} ranks, and does not say how "
                    f"the others relate to them.\n{_WAY_OUT}"
                )
            return whole
    return None


def _place_in(mesh: Any, unnamed_is_data: bool) -> tuple[int, int]:
    """This rank's place along the data-parallel dimensions of a mesh, and their size."""
    if (coordinates := mesh.get_coordinate()) is None:
        raise UsageError("This rank is not in the mesh.\nPass the mesh that it trains in.")
    rank, world_size = 0, 1
    for name, size, coordinate in zip(mesh.mesh_dim_names or [""] * mesh.ndim, mesh.shape, coordinates, strict=True):
        for_data, for_model = bool(_words(name) & _DATA_WORDS), _divides_the_model(name)
        if not (for_data or for_model):
            for_data, for_model = unnamed_is_data, not unnamed_is_data and not name and mesh.ndim == 1
        if size > 1 and for_data == for_model:
            raise UsageError(f"It is unclear whether the mesh's dimension {name!r} is data-parallel.\n{_WAY_OUT}")
        if for_data:
            rank, world_size = rank * size + coordinate, world_size * size
    return rank, world_size


def _divides_the_model(name: str) -> bool:
    return bool(_words(name) & _MODEL_WORDS)


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))
