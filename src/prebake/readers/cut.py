"""Cut text into runs of whole records. Where the cuts fall depends on the content and the unit size alone."""

import codecs
import re
from collections.abc import Iterator

from prebake.places import Place
from prebake.readers.stored import Blocks, StoredBlocks, read_range
from prebake.readers.tasks import FileRange
from prebake.readers.unit import OVERSIZE, Parser, Section

LINE_END = re.compile(rb"\n")

_SLACK = 2**16  # read past a range's end, so that one request mostly finishes its last line
_SEAM = 2**12  # the most of a separator that is found across two blocks


def line_range(span: FileRange, parser: Parser) -> Iterator[Section]:
    """The lines whose first byte lies in this range."""
    offset = max(span.start - 1, 0)
    data = read_range(span.file, offset, span.stop + _SLACK)
    last = span.stop - 1 - offset
    if span.start:
        start = data.find(b"\n", 0, last) + 1
        if not start:
            return
    else:
        start = 3 if data.startswith(codecs.BOM_UTF8) else 0
    stop = data.find(b"\n", last) + 1
    place = Place(span.file.url, "line", None if span.start else 1, span.start, offset + start)
    if not stop:
        begun = max(data.rfind(b"\n") + 1, start)
        further = iter(StoredBlocks(span.file, offset + len(data), _SLACK))
        rest = _rest_of_line(further, parser.max_size - (len(data) - begun))
        data = data[:begun] + OVERSIZE if rest is None else b"".join([data, *rest])
        stop = len(data)
    yield Section(place, parser, data, start, stop)


def _rest_of_line(blocks: Blocks, room: int) -> list[bytes] | None:
    """The blocks up to the next line end, or None if they hold more than `room` bytes."""
    rest = []
    for block in blocks:
        text, end, _ = block.partition(b"\n")
        room -= len(text)
        if room < 0:
            return None
        rest.append(text + end)
        if end:
            break
    return rest


def whole(blocks: Blocks, max_size: int) -> bytes:
    """The stream as one record."""
    taken, size = [], 0
    for block in blocks:
        taken.append(block)
        size += len(block)
        if size > max_size:
            return OVERSIZE
    return b"".join(taken)


def runs(blocks: Blocks, separator: re.Pattern[bytes], unit_size: int, max_size: int) -> Iterator[tuple[int, bytes]]:
    """Cut a stream at the first separator past each `unit_size`. Yields the number of earlier lines, and the run."""
    buffer = bytearray()
    lines = searched = 0
    discarding = False  # the rest of a record that is too large
    for block in blocks:
        buffer += block
        while match := separator.search(buffer, searched if discarding else max(searched, unit_size - 1)):
            end, searched = match.end(), 0
            run = _take(buffer, end)
            if not discarding:
                yield lines, run
            lines += run.count(b"\n")
            discarding = False
        searched = max(len(buffer) - _SEAM, 0)
        if not discarding and len(buffer) > unit_size + max_size + _SEAM:
            begun = max((found.end() for found in separator.finditer(buffer, 0, unit_size + _SEAM)), default=0)
            yield lines, bytes(buffer[:begun]) + OVERSIZE
            discarding = True
        if discarding:
            lines += buffer.count(b"\n", 0, searched)
            del buffer[:searched]
            searched = 0
    if buffer and not discarding:
        yield lines, _take(buffer, len(buffer))


def _take(buffer: bytearray, size: int) -> bytes:
    with memoryview(buffer) as view:
        taken = bytes(view[:size])
    del buffer[:size]
    return taken
