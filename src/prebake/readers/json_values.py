"""Rewrite a JSON array, or objects that span lines, as a record a line. Whole blocks are scanned; nothing is parsed."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from prebake.readers.stored import Blocks, refusal

_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_NEWLINE = ord("\n")


class _Scanner:
    """Finds the brackets and commas that lie outside strings."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = False
        self._escaped = False

    def scan(self, block: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint8], NDArray[np.int64]]:
        """Their positions, their characters, and the depth after each."""
        if self._escaped:
            block = b"_" + block[1:]
        block = block.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = block.endswith(b"\\")
        positions = np.flatnonzero(np.frombuffer(block.translate(_IS_MARK), np.bool_))
        marks = np.frombuffer(block, np.uint8)[positions]
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) ^ self._in_string
        outside = ~(inside | quotes)
        positions, marks = positions[outside], marks[outside]
        depths = np.cumsum(_STEP[marks], dtype=np.int64) + self.depth
        self._in_string = bool(inside[-1]) if len(inside) else self._in_string
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return positions, marks, depths


def _on_one_line(block: bytes) -> NDArray[np.uint8]:
    # Like a line feed, a carriage return is space between values and an error inside a string.
    return np.frombuffer(bytearray(block.replace(b"\n", b"\r")), np.uint8)


def array_as_lines(blocks: Blocks, url: str) -> Iterator[bytes]:
    scanner = _Scanner()
    opened = closed = False
    records = 0
    for block in blocks:
        if not closed:
            positions, marks, depths = scanner.scan(block)
            lines = _on_one_line(block)
            if not opened and len(positions):
                lines[positions[0]], opened = ord(" "), True
            ends = positions[depths <= 0]
            end, closed = (int(ends[0]), True) if len(ends) else (len(block), False)
            commas = positions[(marks == ord(",")) & (depths == 1) & (positions < end)]
            lines[commas] = _NEWLINE
            records += len(commas)
            yield lines[:end].tobytes()
            if closed and block[end] != ord("]"):
                raise refusal(url, f"a bracket or quote is unmatched at record {records + 1}", "Correct the file")
            block = block[end + 1 :]
        if block.strip(b" \t\r\n\x1a"):
            raise refusal(
                url,
                f"more follows the JSON array, which ends at record {records + 1}",
                'Keep one array in a file, or write an object on each line, such as {"messages": [...]}',
            )
    if not closed:
        raise _unclosed(url, records)


def objects_as_lines(blocks: Blocks, url: str) -> Iterator[bytes]:
    scanner = _Scanner()
    records = 0
    for block in blocks:
        positions, marks, depths = scanner.scan(block)
        ends = positions[(depths == 0) & (_STEP[marks] < 0)]
        records += len(ends)
        yield np.insert(_on_one_line(block), ends + 1, _NEWLINE).tobytes()
    if scanner.depth:
        raise _unclosed(url, records)


def _unclosed(url: str, records: int) -> Exception:
    cause = f"the JSON is cut short, or a bracket or quote is unmatched, at record {records + 1}"
    return refusal(url, cause, "Correct the file, or copy it again")
