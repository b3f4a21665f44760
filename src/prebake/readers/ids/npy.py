"""NumPy's .npy. A flat array is cut into documents after each end token, and a table has a record in each row."""

import functools
import io
import math
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prebake.files import FileInfo
from prebake.places import Place
from prebake.readers.ids.sections import TOO_LARGE, IdDocuments
from prebake.readers.stored import BLOCK, COPY_AGAIN, read_range, refusal
from prebake.readers.tasks import FileRange
from prebake.readers.unit import Section

_LONGEST_HEADER = 2**14
_SLACK = 2**14  # ids read past a range's end, so that one request mostly finishes its last document
_SAVE = "Save the ids as one flat array of whole numbers"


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


def npy_sections(span: FileRange, max_size: int, unit_size: int) -> Iterator[tuple[Section, int]]:
    """The records whose first byte lies in this range. Each section comes with the offset reached."""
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
        return parser.section(place, np.full(last - first, TOO_LARGE), b"")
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
    lengths = np.append(lengths, sum(map(len, final)) or TOO_LARGE)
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
