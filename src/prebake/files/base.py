"""What local disks and remote stores have in common: the facts of a file, and a stream over range requests."""

import io
from collections.abc import Callable
from typing import NamedTuple

Chunk = bytes | bytearray | memoryview
_LEAST = 16 * 1024
_MOST_AHEAD = 16 * 2**20


class FileInfo(NamedTuple):
    url: str
    size: int
    stamp: str  # changes whenever the content does; may also change when it does not


class Location(NamedTuple):
    """Where a store that redirects its downloads serves a file for now."""

    url: str
    found_at: float  # seconds since the epoch


class RangeReader(io.BufferedIOBase):
    """Reads further ahead the longer it is read in order: a compressed file comes in large requests, a column alone."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._run_start = 0  # where the present run of adjacent requests began
        self._run_requests = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(22, "Invalid argument")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        parts = []
        while self._position < stop:
            parts.append(self.read1(stop - self._position))
        return b"".join(parts)

    def read1(self, size: int = -1) -> bytes:
        data = self._look(_LEAST if size < 0 else size)
        self._position += len(data)
        return data

    def peek(self, size: int = 0) -> bytes:
        return self._look(4096)

    def close(self) -> None:
        self._buffer = b""
        super().close()

    def _look(self, size: int) -> bytes:
        start = self._position
        if start >= self._size or not size:
            return b""
        buffer_stop = self._buffer_start + len(self._buffer)
        if not self._buffer_start <= start < buffer_stop:
            if start != buffer_stop:
                self._run_start, self._run_requests = start, 0
            ahead = min((start - self._run_start) // 2, _LEAST << min(2 * self._run_requests, 20))
            stop = min(start + min(max(size, ahead, _LEAST), _MOST_AHEAD), self._size)
            self._buffer, self._buffer_start = self._fetch(start, stop), start
            self._run_requests += 1
        return self._buffer[start - self._buffer_start : start - self._buffer_start + size]
