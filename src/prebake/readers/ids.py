"""Binary files of ready token ids.

Megatron keeps raw ids in a .bin, and in a .idx where its sequences lie and which of them make up a document.
In NumPy's .npy, a flat array is cut into documents after each end token, and a table has a record in each row.
"""

import functools
import io
import math
import struct
from bisect import bisect_left
from collections import Counter
from itertools import pairwise
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake import messages
from prebake.errors import DataError
from prebake.files import FileInfo
from prebake.order.arrays import Ints, offsets_of
from prebake.places import Place
from prebake.readers.stored import BLOCK, COPY_AGAIN, read_range, reading, refusal
from prebake.readers.tasks import FileRange
from prebake.readers.unit import Located, Numbered, Parser, Section, too_large

_TOO_LARGE = -1  # in place of the length of a document that was not read

# Megatron
MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_STEP = 2**16  # entries of the index that are in memory at once
_PAGE = 2**12  # entries that a search reads at once

# NumPy
_LONGEST_HEADER = 2**14
_SLACK = 2**14  # ids read past a range's end, so that one request mostly finishes its last document
_SAVE = "Save the ids as one flat array of whole numbers"


class IdDocuments(Parser, frozen=True, tag="IdDocuments"):
    """Its sections hold the number of documents and their lengths, each as an int64, and then all their ids."""

    dtype: str
    end_id: int | None  # a document that lacks this last id is counted
    by_token: bool = False  # a record's number is the offset of its first id

    def records(self, section: Section, notes: Counter[str]) -> Numbered:
        count = int.from_bytes(section.data[:8], "little")
        lengths = np.frombuffer(section.data, "<i8", count, 8)
        ids = np.frombuffer(section.data, self.dtype, offset=8 + lengths.nbytes)
        for index, (start, stop) in enumerate(pairwise(offsets_of(np.maximum(lengths, 0)).tolist())):
            number = start if self.by_token else index
            if lengths[index] == _TOO_LARGE:
                yield number, too_large(self.max_size)
                continue
            if start < stop and self.end_id is not None and int(ids[stop - 1]) != self.end_id:
                notes[messages.UNENDED_IDS] += 1
            yield number, {"input_ids": ids[start:stop] if start < stop else []}

    def section(self, place: Place, lengths: Ints, ids: bytes | memoryview) -> Section:
        head = np.concatenate([[len(lengths)], lengths]).astype("<i8")
        return Section.of(place, self, b"".join([head.data, ids]))


def megatron_sections(span: FileRange, max_size: int, unit_size: int) -> Located:
    """The documents whose first byte lies in this range of a .bin."""
    assert span.index
    index = _Index(span.index, span.file)
    parser = IdDocuments(max_size, index.dtype.str, span.end_id)
    first = index.first_from(span.start)
    last = index.documents if span.stop == span.file.size else index.first_from(span.stop)
    for batch in range(first, last, _STEP):
        offsets = index.offsets(batch, min(batch + _STEP, last))
        at = 0
        while at < len(offsets) - 1:
            # Only a section's last document can end past the unit's size, and only it can be too large to hold.
            stop = min(int(np.searchsorted(offsets, offsets[at] + min(unit_size, max_size))), len(offsets) - 1)
            lengths, end = np.diff(offsets[at : stop + 1]) // index.dtype.itemsize, int(offsets[stop])
            if end - offsets[stop - 1] > max_size:
                lengths[-1], end = _TOO_LARGE, int(offsets[stop - 1])
            place = Place(span.file.url, "document", batch + at + 1)
            yield parser.section(place, lengths, read_range(span.file, int(offsets[at]), end)), min(end, span.stop)
            at = stop


class _Index:
    """Reads a .idx in pieces: the sequences' lengths, their offsets in `data`, and each document's first sequence."""

    def __init__(self, file: FileInfo, data: FileInfo) -> None:
        self._file, self._data = file, data
        head = _cached(file, 0, HEADER.size)
        if len(head) < HEADER.size or not head.startswith(MAGIC):
            raise refusal(file.url, "this is not the index of a Megatron dataset", "Name the .idx that Megatron wrote")
        _, version, code, self._sequences, marks = HEADER.unpack(head)
        if version != 1 or code not in _DTYPES:
            cause = f"this index has version {version} and values of type {code}"
            raise refusal(file.url, cause, "Give one of version 1 whose values are whole numbers")
        self.dtype = np.dtype(_DTYPES[code])
        self._offsets_at = HEADER.size + 4 * self._sequences
        self._marks_at = self._offsets_at + 8 * self._sequences
        if self._sequences and file.size == self._marks_at + 8 * marks + self._sequences:
            raise refusal(file.url, "this dataset is multimodal", "Give one that holds only text")
        if file.size != self._marks_at + 8 * marks:
            raise self._damaged("its size does not fit its header")
        # A writer that never ends a document leaves only the first mark.
        self._marked = marks > 1
        self.documents: int = marks - 1 if self._marked else self._sequences
        if self._first_sequence(0) or self._first_sequence(self.documents) != self._sequences or self._offset(0):
            raise self._damaged("its documents do not cover its sequences")
        if self._sequences:  # before any work is done, and again as each sequence is read
            self._checked_offsets(self._sequences - 1, self._sequences)
        elif data.size:
            raise self._mismatch()

    def first_from(self, offset: int) -> int:
        """The number of the first document that starts at this byte or later."""
        return bisect_left(range(self.documents), offset, key=lambda number: self._offset(self._first_sequence(number)))

    def offsets(self, first: int, last: int) -> Ints:
        """The byte at which each of these documents starts, and last where they end."""
        marks = self._read(self._marks_at, "<i8", first, last + 1) if self._marked else np.arange(first, last + 1)
        if marks[0] < 0 or marks[-1] > self._sequences or (np.diff(marks) < 0).any():
            raise self._damaged("its documents are out of order")
        offsets = np.full(len(marks), self._offset(int(marks[-1])))
        for start in range(marks[0], marks[-1], _STEP):
            stop = min(start + _STEP, int(marks[-1]))
            inside = (marks >= start) & (marks < stop)
            offsets[inside] = self._checked_offsets(start, stop)[marks[inside] - start]
        return offsets

    def _checked_offsets(self, start: int, stop: int) -> Ints:
        """Where these sequences start, once it is sure that each ends where the next begins."""
        offsets, lengths = self._read(self._offsets_at, "<i8", start, stop), self._read(HEADER.size, "<i4", start, stop)
        ends = np.append(offsets[1:], self._offset(stop))
        if (lengths < 0).any() or (offsets + lengths * self.dtype.itemsize != ends).any():
            raise self._mismatch()
        if offsets[0] < 0 or ends[-1] > self._data.size or offsets[0] % self.dtype.itemsize:
            raise self._mismatch()
        return offsets

    def _first_sequence(self, document: int) -> int:
        sequence = self._entry(self._marks_at, document) if self._marked else document
        if not 0 <= sequence <= self._sequences:
            raise self._damaged("a document lies outside it")
        return sequence

    def _offset(self, sequence: int) -> int:
        return self._data.size if sequence == self._sequences else self._entry(self._offsets_at, sequence)

    def _entry(self, table: int, number: int) -> int:
        page, within = divmod(number, _PAGE)
        entries = _cached(self._file, table + 8 * _PAGE * page, 8 * _PAGE)
        return int.from_bytes(entries[8 * within : 8 * within + 8], "little", signed=True)

    def _read(self, table: int, dtype: str, start: int, stop: int) -> Ints:
        size = np.dtype(dtype).itemsize
        with reading(self._file):
            data = read_range(self._file, table + size * start, table + size * stop)
        return np.frombuffer(data, dtype).astype(np.int64)

    def _damaged(self, detail: str) -> DataError:
        return refusal(self._file.url, f"the index is cut short or damaged ({detail})", COPY_AGAIN)

    def _mismatch(self) -> DataError:
        cause = f"the index does not fit the {self._data.size:,} bytes of its .bin"
        return refusal(self._file.url, cause, "Copy both files again, from one run of Megatron")


@functools.lru_cache(maxsize=256)
def _cached(file: FileInfo, start: int, size: int) -> bytes:
    """The searches for neighbouring ranges pass through the same pages."""
    with reading(file):
        return read_range(file, start, start + size)


class _Array(NamedTuple):
    file: FileInfo
    start: int  # of its values, in bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def item_size(self) -> int:
        """The bytes of one id, or of one row of a table."""
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def first_from(self, offset: int) -> int:
        """The number of the first item that starts at this byte or later."""
        return max(0, -((self.start - offset) // self.item_size))

    def read(self, first: int, last: int) -> NDArray[Any]:
        data = read_range(self.file, self.start + first * self.item_size, self.start + last * self.item_size)
        return np.frombuffer(data, self.dtype)


def npy_sections(span: FileRange, max_size: int, unit_size: int) -> Located:
    """The records whose first byte lies in this range."""
    array = _open(span.file)
    if not math.prod(array.shape):
        return
    flat = len(array.shape) == 1
    parser = IdDocuments(max_size, array.dtype.str, span.end_id if flat else None, by_token=flat)
    step, stop = max(min(unit_size, max_size) // array.item_size, 1), array.first_from(span.stop)
    for first in range(array.first_from(span.start), stop, step):
        last = min(first + step, stop)
        if section := (_documents if flat else _rows)(array, first, last, parser):
            yield section, min(array.start + last * array.item_size, span.stop)


def _rows(array: _Array, first: int, last: int, parser: IdDocuments) -> Section:
    place = Place(array.file.url, "row", first + 1)
    if array.item_size > parser.max_size:
        return parser.section(place, np.full(last - first, _TOO_LARGE), b"")
    return parser.section(place, np.full(last - first, array.shape[1]), array.read(first, last).data)


def _documents(array: _Array, first: int, last: int, parser: IdDocuments) -> Section | None:
    """The documents that start at these ids: at the very first, or after an end token."""
    before = max(first - 1, 0)
    ids = array.read(before, last + _SLACK)
    starts = np.flatnonzero(ids[: last - 1 - before] == parser.end_id) + 1
    starts = starts if first else np.append(0, starts)
    if not len(starts):
        return None
    lengths, whole = np.diff(starts), ids[starts[0] : starts[-1]]
    final = _up_to_end(array, ids[starts[-1] :], before + len(ids), parser)
    place = Place(array.file.url, "token", before + int(starts[0]) + 1)
    lengths = np.append(lengths, sum(map(len, final)) or _TOO_LARGE)
    return parser.section(place, lengths, b"".join(piece.data for piece in (whole, *final)))


def _up_to_end(array: _Array, begun: NDArray[Any], position: int, parser: IdDocuments) -> list[NDArray[Any]]:
    """The pieces of a document, which goes on at `position` after `begun`. There are none if it is too large."""
    pieces, size, piece = [], 0, begun
    while len(piece) and size <= parser.max_size:
        ends = np.flatnonzero(piece == parser.end_id)
        pieces.append(piece[: ends[0] + 1] if len(ends) else piece)
        size += pieces[-1].nbytes
        if len(ends):
            break
        piece, position = array.read(position, position + BLOCK), position + BLOCK
    return pieces if size <= parser.max_size else []


@functools.lru_cache(maxsize=16)
def _open(file: FileInfo) -> _Array:
    head = io.BytesIO(read_range(file, 0, _LONGEST_HEADER))
    if not head.getvalue().startswith(np.lib.format.MAGIC_PREFIX):
        way_out = "If it holds bare ids, as OLMo's files do, add one with np.save(new, np.memmap(old, dtype, 'r'))"
        raise refusal(file.url, "this file has no .npy header to tell the type of its values", way_out)
    try:
        old = np.lib.format.read_magic(head) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(head)
    except (ValueError, SyntaxError, TypeError, TokenError):
        raise refusal(file.url, "its .npy header is cut short or damaged", COPY_AGAIN) from None
    if dtype.kind not in "iu":
        raise refusal(file.url, f"this array holds values of type {dtype}, not ids", _SAVE)
    if len(shape) not in (1, 2) or (by_column and min(shape) > 1 and len(shape) > 1):
        order = " in Fortran's order" if by_column else ""
        raise refusal(file.url, f"this array has the shape {shape}{order}", f"{_SAVE}, or as rows in C's order")
    if min(shape) < 0 or file.size != head.tell() + dtype.itemsize * math.prod(shape):
        raise refusal(file.url, f"its size does not fit the shape {shape} in its header", COPY_AGAIN)
    return _Array(file, head.tell(), dtype, shape)
