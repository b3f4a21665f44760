"""Tokenize once on CPUs, then feed any trainer on any number of ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prebake.errors import DataError, PrebakeError, StorageError, UsageError
from prebake.errors import refuse_windows as _refuse_windows

if TYPE_CHECKING:
    from prebake.api import follow, open, prepare, stream
    from prebake.images import Image
    from prebake.loading.batches import Batches
    from prebake.loading.dataset import Dataset
    from prebake.loading.documents import Document
    from prebake.loading.rows import Rows
    from prebake.loading.run import Run
    from prebake.places import Origin
    from prebake.records.transform.running import Skip

__version__ = "0.3.0"
__all__ = [
    "Batches",
    "DataError",
    "Dataset",
    "Document",
    "Image",
    "Origin",
    "PrebakeError",
    "Rows",
    "Run",
    "Skip",
    "StorageError",
    "UsageError",
    "follow",
    "open",
    "prepare",
    "stream",
]

# Resolved on first use, so that `import prebake` costs nothing.
_HOMES = {
    "follow": "api",
    "open": "api",
    "prepare": "api",
    "stream": "api",
    "Batches": "loading.batches",
    "Dataset": "loading.dataset",
    "Document": "loading.documents",
    "Image": "images",
    "Origin": "places",
    "Rows": "loading.rows",
    "Run": "loading.run",
    "Skip": "records.transform.running",
}
_ADAPTERS = ("torch", "hf", "torchtitan", "torchtune")


def __getattr__(name: str) -> Any:
    if name in _ADAPTERS or name in _HOMES:
        _refuse_windows()
    if name in _ADAPTERS:
        return import_module(f"prebake.{name}")
    if name in _HOMES:
        return getattr(import_module(f"prebake.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'prebake' has no attribute {name!r}")
