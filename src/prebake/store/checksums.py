"""The checksum of a file's data: a running CRC-32, noted after each disk page's worth.

Any run of whole pages is checked by one call: the CRC at its start, carried over its bytes, must give that at its end.
That serves a short local read and a downloaded chunk alike.
"""

import base64
from itertools import accumulate

import numpy as np
from isal.isal_zlib import crc32

from prebake.files import Chunk
from prebake.identity import checksum_of

PAGE = 4096
CHUNK = 256 * 1024  # what is downloaded and cached as one
_PAGES_IN_CHUNK = CHUNK // PAGE


def encode_checksums(data: Chunk) -> str:
    """The checksums of some data, as a header holds them."""
    return base64.b64encode(_running(data)).decode()


class Checksums:
    """Sound pages from `first` up to `stop` take the CRC from `starts[first]` to `ends[stop]`."""

    def __init__(self, size: int, encoded: str) -> None:
        stored = np.frombuffer(base64.b64decode(encoded), "<u4").reshape(-(-size // PAGE) + 1)
        self.starts = self.ends = stored.astype(np.uint32).data

    def is_sound(self, chunk: int, data: Chunk) -> bool:
        """Whether `data` is the whole chunk with this number."""
        first = chunk * _PAGES_IN_CHUNK
        return crc32(data, self.starts[first]) == self.ends[min(first + _PAGES_IN_CHUNK, len(self.ends) - 1)]


class OldChecksums(Checksums):
    """Formats 1 and 2 have a hash of each chunk instead. No page passes until its chunk has been found sound."""

    def __init__(self, size: int, hashes: list[str]) -> None:
        self._hashes, count = hashes, -(-size // PAGE) + 1
        self.starts, self.ends = np.zeros(count, np.uint32).data, np.ones(count, np.uint32).data

    def is_sound(self, chunk: int, data: Chunk) -> bool:
        if checksum_of(data) != self._hashes[chunk]:
            return False
        first, running = chunk * _PAGES_IN_CHUNK, _running(data)
        self.starts[first : first + len(running) - 1] = running[:-1]
        self.ends[first + 1 : first + len(running)] = running[1:]
        return True


def _running(data: Chunk) -> memoryview:
    view = memoryview(data)
    pages = (view[start : start + PAGE] for start in range(0, len(view), PAGE))
    return np.fromiter(accumulate(pages, lambda crc, page: crc32(page, crc), initial=0), np.uint32).data
