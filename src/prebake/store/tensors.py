"""Immutable safetensors files that can be checked and read in pieces.

The manifest holds the checksum of a file's header, and the header holds that of the data behind it.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from prebake import files
from prebake.errors import DamagedFile, MissingFile, StorageError
from prebake.files.local import explained
from prebake.identity import canonical, checksum_of
from prebake.store.checksums import CHUNK, PAGE, Checksums, OldChecksums, encode_checksums

_DTYPES = {"F64": "<f8", "I64": "<i8", "U32": "<u4", "I32": "<i4", "U16": "<u2", "U8": "|u1"}
_NAMES = {code: name for name, code in _DTYPES.items()}
FIRST_READ = 8192  # holds the whole header of a shard of the default size


class Stored(msgspec.Struct, frozen=True, gc=False):
    """A file as the manifest lists it."""

    path: str  # from the dataset's folder
    size: int
    checksum: str

    @property
    def checksums_file(self) -> "Stored | None":
        """Another file whose header holds this one's page checksums. Only shards of format 2 have one."""
        return None


class Tensor(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int  # of its first byte in the file
    stride: int  # bytes in one step along its first axis


class Serialized(NamedTuple):
    """The bytes of a file that is yet to be written."""

    head: bytes
    data: memoryview

    @property
    def checksum(self) -> str:
        return checksum_of(self.head)

    def describe(self, path: str) -> Stored:
        return Stored(path, len(self.head) + len(self.data), self.checksum)

    def write(self, root: str, path: str, *, replace: bool = False) -> Stored:
        files.write(files.join(root, path), self, replace=replace)
        return self.describe(path)


def serialize(tensors: Mapping[str, NDArray[Any]], metadata: Mapping[str, Any]) -> Serialized:
    """A file's bytes, which depend on the arguments alone.

    Files are named and cached by their header's checksum, and a CRC is too short for that. So the header also has a
    `digest` that stands for the data, unless `metadata` brings its own.
    """
    entries, data = lay_out(tensors)
    digest = metadata.get("digest") or checksum_of(data)
    return with_header(entries, data, {**metadata, "digest": digest, "pages": encode_checksums(data)})


def lay_out(tensors: Mapping[str, NDArray[Any]]) -> tuple[dict[str, Any], memoryview]:
    """The header's entry for each tensor, and their bytes end to end."""
    # Widest first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0]))
    data = memoryview(b"".join(np.ascontiguousarray(array).data for _, array in ordered))
    entries = {}
    end = 0
    for name, array in ordered:
        start, end = end, end + array.nbytes
        entries[name] = {"dtype": _NAMES[array.dtype.str], "shape": array.shape, "data_offsets": (start, end)}
    return entries, data


def with_header(entries: Mapping[str, Any], data: memoryview, metadata: Mapping[str, Any]) -> Serialized:
    text = canonical({**entries, "__metadata__": {"prebake": canonical(metadata).decode()}})
    text += b" " * (-len(text) % 8)
    return Serialized(len(text).to_bytes(8, "little") + text, data)


def json_tensor(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(canonical(value), np.uint8)


class TensorFile:
    """An open file, safe to share between threads and across a fork. It holds no descriptor of its own.

    Opening checks the size and the header, against `expected` where that is given. Every read is then checked.
    """

    is_local = True

    def __init__(self, url: str, expected: Stored | None = None) -> None:
        self.url = url
        head = self._fetch(0, FIRST_READ)
        self.data_start = 8 + int.from_bytes(head[:8], "little")
        if len(head) < self.data_start < 2**27:
            head = self._fetch(0, self.data_start)
        self.checksum = checksum_of(head[: self.data_start])
        if expected and self.checksum != expected.checksum:
            raise self.damaged("its header has another checksum than the manifest lists")
        try:
            header = msgspec.json.decode(head[8 : self.data_start])
            self.metadata: dict[str, Any] = msgspec.json.decode(header.pop("__metadata__")["prebake"])
            self.tensors = {name: self._describe(**entry) for name, entry in header.items()}
            self.size = self.data_start + sum(tensor.shape[0] * tensor.stride for tensor in self.tensors.values())
            self._check_size()
            size, pages = self.size - self.data_start, self.metadata.pop("pages", None)
            self.checksums = Checksums(size, pages) if pages else OldChecksums(size, self.metadata["chunks"])
        except (msgspec.DecodeError, ValueError, KeyError, TypeError, AttributeError, IndexError):
            raise self.damaged("its header cannot be read") from None

    @property
    def chunks(self) -> range:
        return range(-(-(self.size - self.data_start) // CHUNK))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A read-only slice along a tensor's first axis."""
        dtype, shape, _, _ = self.tensors[name]
        flat = np.frombuffer(self.slicer(name)(start, shape[0] if stop is None else stop), dtype)
        return flat if len(shape) == 1 else flat.reshape(-1, *shape[1:])

    def slicer(self, name: str) -> Callable[[int, int], bytes]:
        """A function that gives the checked bytes of a tensor's slice. The loader spends most of its time in it."""
        _, _, offset, stride = self.tensors[name]
        data_start, local, starts, ends = self.data_start, self.is_local, self.checksums.starts, self.checksums.ends
        base, kept = offset - data_start, (0, b"")  # tiny documents take thousands of slices from the last pages read

        def read(start: int, stop: int) -> bytes:
            nonlocal kept
            start, stop, (at, data) = base + start * stride, base + stop * stride, kept
            if start < at or stop > at + len(data):
                first, last = start // PAGE, (stop + PAGE - 1) // PAGE
                at, sound = first * PAGE, False
                try:
                    if local:
                        descriptor = _descriptor(self)
                        data = os.pread(descriptor.number, last * PAGE - at, data_start + at)
                        sound = crc32(data, starts[first]) == ends[last]
                except OSError:
                    pass  # the second try explains it
                if not sound:
                    data = self._read_by_chunks(at, min(last * PAGE, self.size - data_start))
                kept = at, data
            return data[start - at : stop - at]

        return read

    def verify(self) -> None:
        """Check every byte."""
        for number in self.chunks:
            self._read_chunk(number)

    def damaged(self, cause: str) -> StorageError:
        return damaged(self.url, cause)

    def _wrong_checksum(self, data_offset: int) -> StorageError:
        return self.damaged(f"the data after byte {self.data_start + data_offset} has a wrong checksum")

    def _read_by_chunks(self, start: int, stop: int) -> bytes:
        """Read data that the page checksums did not vouch for. It is damaged, or they are not known yet."""
        chunks = map(self._read_chunk, range(start // CHUNK, -(-stop // CHUNK)))
        return b"".join(chunks)[start % CHUNK : start % CHUNK + stop - start]

    def _read_chunk(self, number: int) -> bytes:
        start = self.data_start + number * CHUNK
        data = self._read_unchecked(start, min(CHUNK, self.size - start))
        if not self.checksums.is_sound(number, data):
            raise self._wrong_checksum(number * CHUNK)
        return data

    def _read_unchecked(self, offset: int, size: int) -> bytes:
        try:
            data = self._fetch(offset, size)
        except FileNotFoundError:
            raise missing(self.url) from None
        if len(data) != size:
            raise self.damaged("it is cut short")
        return data

    def _describe(self, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
        kind = np.dtype(_DTYPES[dtype])
        return Tensor(kind, tuple(shape), self.data_start + data_offsets[0], kind.itemsize * math.prod(shape[1:]))

    def _check_size(self) -> None:
        descriptor = _descriptor(self)  # a name keeps it open, also if another thread empties the cache now
        if (size := os.fstat(descriptor.number).st_size) != self.size:
            raise self.damaged(f"it has {size} bytes instead of {self.size}")

    def _fetch(self, offset: int, size: int) -> bytes:
        descriptor = _descriptor(self)  # held until the read ends, whatever other threads open meanwhile
        try:
            return os.pread(descriptor.number, size, offset)
        except OSError:
            with explained("read", self.url):
                raise


def damaged(url: str, cause: str) -> DamagedFile:
    error = DamagedFile(
        f"{files.display(url)} is damaged: {cause}.\n"
        "Restore it from a copy, or delete it and run prebake prepare again."
    )
    error.url = url
    return error


def missing(url: str) -> MissingFile:
    error = MissingFile(
        f"{files.display(url)} is missing.\nCopy the dataset again, or run prebake prepare to rebuild what is gone."
    )
    error.url = url
    return error


class _Descriptor:
    def __init__(self, path: str) -> None:
        self.number = -1
        try:  # a shuffled read reopens files often, and entering `explained` costs more than opening one
            self.number = os.open(path, os.O_RDONLY)
        except OSError:
            with explained("read", path):
                raise

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


@functools.lru_cache(maxsize=96)  # well under 256, the lowest limit that systems set by default
def _descriptor(file: TensorFile) -> _Descriptor:
    return _Descriptor(file.url)


def close_descriptors() -> None:
    """Let go of all open files, so that deleted ones free their disk space. They reopen when read."""
    _descriptor.cache_clear()
