"""A dataset's folder or bucket prefix, and the files that lie in it.

A dataset may borrow files from another, its lender. Their paths name the lender, so whatever holds a shard can open it:
shards/s3%3A%2F%2Fteam%2Ftokens/KEY.safetensors stands for s3://team/tokens/shards/KEY.safetensors.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import msgspec

from prebake import files
from prebake.errors import MissingFile, StorageError
from prebake.identity import key_of
from prebake.store.checksums import Checksums
from prebake.store.tensors import Serialized, Stored, TensorFile, missing

if TYPE_CHECKING:
    from prebake.store.cache import ChunkCache


MANIFEST = "manifest.json"
REJECTS = "rejects.jsonl"
SHARDS = "shards"
COMPANIONS = "companions"
ORIGINS = "origins"
DROPS = "drops"
COLUMNS = "columns"
IMAGES = "images"
INDEX = "index"
LAYOUTS = "layouts"
TOKENIZERS = "tokenizers"
WORK = ".prebake"  # stamps, receipts and leases: no part of the dataset
RECORDS = f"{WORK}/records"  # copies of the records that were given from Python
SIGNATURES = f"{WORK}/signatures"
MATCHING = f"{WORK}/matching"  # the working files of a search for duplicates
TENSOR_FOLDERS = (SHARDS, COMPANIONS, ORIGINS, DROPS, COLUMNS, INDEX, LAYOUTS)


class Folder:
    """Opens a dataset's files and remembers their headers. Pickles as its address."""

    def __init__(self, url: str, cache: "ChunkCache | None" = None) -> None:
        self.url = url
        self.cache = cache
        self.remote = files.is_remote(url) or cache is not None  # a local dataset may have a remote lender
        self._open: dict[str, TensorFile] = {}

    def __reduce__(self) -> Any:
        return files.with_secrets((Folder, (self.url, self.cache)), [self.url])

    def join(self, *names: str) -> str:
        return files.join(self.url, *names)

    def address(self, path: str) -> str:
        """Where a file that the manifest lists lies: here, or with a lender."""
        return files.join(*(lender_of(path) or (self.url, path)))

    def open(self, stored: Stored) -> TensorFile:
        """A file that a manifest lists, checked against that entry. Its header is read only once."""
        file = self._open.get(stored.path)
        if file is None:
            try:
                file = self.open_path(stored.path, stored)
            except FileNotFoundError:
                lent = lender_of(stored.path)
                raise (withdrawn(*lent) if lent else missing(self.join(stored.path))) from None
            if not files.is_remote(file.url) and (other := stored.checksums_file):
                with suppress(FileNotFoundError, StorageError, KeyError):  # the file's own, coarser checksums serve
                    pages = self.open_path(other.path, other).metadata["shard_pages"]
                    file.checksums = Checksums(file.size - file.data_start, pages)
            if len(self._open) >= 20_000:  # bounds the memory of headers
                self._open = {}
            self._open[stored.path] = file
        return file

    def forget(self) -> None:
        """Read every header anew, since files may have been replaced."""
        self._open = {}

    def is_sound(self, stored: Stored) -> bool:
        """Whether a file is there, with every byte as it was written."""
        try:
            self.open_path(stored.path, stored).verify()
        except (FileNotFoundError, StorageError):
            return False
        return True

    def store(self, subfolder: str, serialized: Serialized) -> Stored:
        """Write a file that is named by its content, unless a sound copy is there already."""
        stored = serialized.describe(f"{subfolder}/{key_of(serialized.checksum)}.safetensors")
        self.write_once(stored, serialized)
        return stored

    def write_once(self, stored: Stored, serialized: Serialized) -> bool:
        """Write a file unless a sound copy is there already, and say whether it was written."""
        present = files.exists(self.join(stored.path))
        if present and self.is_sound(stored):
            return False
        serialized.write(self.url, stored.path, replace=present)
        return True

    def is_open(self, stored: Stored) -> bool:
        return stored.path in self._open

    def open_path(self, path: str, expected: Stored | None = None) -> TensorFile:
        """Open a file afresh. Unlike `open`, this raises FileNotFoundError if it is missing."""
        if path.startswith("/") or ".." in path:
            raise StorageError(
                f"{files.display(self.url)} is damaged: it lists {path!r}, which lies outside it.\n"
                "Copy the dataset again from a place that you trust, or prepare it anew."
            )
        if not files.is_remote(url := self.address(path)):
            return TensorFile(url, expected)
        from prebake.store.remote import RemoteTensorFile

        return RemoteTensorFile(url, expected, self.cache)

    def prefetch(self, slices: Iterable[tuple[Stored, str, int, int]]) -> None:
        """Start fetching (file, tensor, start, stop) slices that will be read soon. Local files need none."""
        if self.remote and self.cache:
            from prebake.store.remote import prefetch

            remote = (part for part in slices if files.is_remote(self.address(part[0].path)))
            prefetch(self.open, self.is_open, self.cache, remote)


class Lender(msgspec.Struct, frozen=True):
    url: str
    version: str


def borrowed_name(name: str, lender: str) -> str:
    """What a borrower calls a file of this name. One that the lender has itself borrowed keeps its name."""
    return name if "/" in name else f"{quote(lender, safe='').replace('.', '%2E')}/{name}"


def lender_of(path: str) -> tuple[str, str] | None:
    """The lender's address and the path there, if this path of a stored file is a borrowed one."""
    if "%2F" not in path or path.count("/") < 2:
        return None
    folder, lender, name = path.split("/", 2)
    return unquote(lender), f"{folder}/{name}"


def withdrawn(lender: str, path: str) -> MissingFile:
    return MissingFile(
        f"This dataset borrows from {files.display(lender)}, which no longer has {path}: the lender was moved, or "
        "prepared anew and cleaned.\nRestore it, or correct the source's `prepared` or `version` and prepare again."
    )
