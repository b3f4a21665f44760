"""Megatron's indexed dataset: raw ids in .bin, and in .idx where its sequences lie and which make up a document."""

import functools
import struct
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from prebake.errors import DataError
from prebake.files import FileInfo
from prebake.order.arrays import Ints
from prebake.places import Place
from prebake.readers.ids.sections import TOO_LARGE, IdDocuments
from prebake.readers.stored import COPY_AGAIN, read_range, reading, refusal
from prebake.readers.tasks import FileRange
from prebake.readers.unit import Section

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type of the ids, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_STEP = 2**16  # entries of the index that are in memory at once
_PAGE = 2**12  # entries that a search reads at once


def megatron_sections(span: FileRange, max_size: int, unit_size: int) -> Iterator[tuple[Section, int]]:
    """The documents whose first byte lies in this range of a .bin. Each section comes with the offset reached."""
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
                lengths[-1], end = TOO_LARGE, int(offsets[stop - 1])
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
