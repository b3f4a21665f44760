"""A file's bytes as a stream of blocks: as stored, decompressed, or turned into UTF-8."""

import codecs
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

from prebake import files
from prebake.errors import DataError, UsageError, printable
from prebake.files import FileInfo

Blocks = Iterator[bytes]
T = TypeVar("T")

BLOCK = 2**20
COPY_AGAIN = "Copy or download it again"


def refusal(url: str, cause: str, way_out: str) -> DataError:
    """The error for an input file that cannot be used."""
    return DataError(printable(f"{files.display(url)}: {cause}.\n{way_out}."))


def _changed(file: FileInfo) -> DataError:
    return refusal(file.url, "the file changed while it was read", "Let its writer finish, and run again")


def for_each(action: Callable[[FileInfo], T], listed: Collection[FileInfo]) -> list[T]:
    """The result of an action for each file. Remote files are done several at a time."""
    if sum(files.is_remote(file.url) for file in listed) < 2:
        return list(map(action, listed))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(16) as threads:
        return list(threads.map(action, listed))


def check_unchanged(file: FileInfo) -> None:
    if files.is_fixed(file.url):
        return
    try:
        now = files.stat(file.url)
    except (FileNotFoundError, IsADirectoryError):
        raise _changed(file) from None
    if portable(now)[1:] != portable(file)[1:]:
        raise _changed(file)


def portable(file: FileInfo) -> FileInfo:
    """The file with a stamp that is the same on every machine.

    A local stamp ends in the inode, which some shared file systems number anew on each machine, and a worker checks the
    stamp that the driver saw. The change time, which stays in, also tells of a file that was replaced.
    """
    return file if files.is_remote(file.url) else FileInfo(file.url, file.size, file.stamp.rpartition("-")[0])


@contextmanager
def reading(file: FileInfo) -> Iterator[None]:
    """Explain what goes wrong while a file is read. One that changes looks damaged, so that is ruled out first."""
    try:
        yield
    except FileNotFoundError:
        raise _changed(file) from None
    except OSError as error:
        raise refusal(file.url, f"cannot be read: {error.strerror or error}", "Check the file and its disk") from None
    except DataError:
        check_unchanged(file)
        raise


def read_range(file: FileInfo, start: int, stop: int) -> bytes:
    stop = min(stop, file.size)
    if files.is_remote(file.url):  # a reader checks each reply against the stamp
        with files.reader(file) as stream:
            stream.seek(start)
            return stream.read(max(stop - start, 0))
    data = files.read(file.url, start, stop) if start < stop else b""
    if len(data) < stop - start:
        raise _changed(file)
    return data


class StoredBlocks:
    """The bytes from `position` on. Requests start small and grow, for readers that want only a little."""

    def __init__(self, file: FileInfo, position: int = 0, first: int = BLOCK, fetched: bytes = b"") -> None:
        self._file = file
        self._fetched = fetched  # the first bytes, where they are at hand
        self._request = first
        self.position = position

    def __iter__(self) -> Blocks:
        largest = 16 * BLOCK if files.is_remote(self._file.url) else BLOCK
        while data := self._fetched or read_range(self._file, self.position, self.position + self._request):
            self._fetched = b""
            self._request = min(self._request * 4, largest)
            for start in range(0, len(data), BLOCK):
                block = data[start : start + BLOCK]
                self.position += len(block)
                yield block


def peek(blocks: Blocks, size: int) -> tuple[bytes, Blocks]:
    """The first bytes, and a stream that still starts with them."""
    taken = b""
    while len(taken) < size and (block := next(blocks, None)) is not None:
        taken += block
    return taken[:size], chain([taken] if taken else [], blocks)


def skip(blocks: Blocks, size: int) -> Blocks:
    for block in blocks:
        if size < len(block):
            yield block[size:]
        size = max(size - len(block), 0)


def decompress(blocks: Blocks, compression: str, url: str) -> Blocks:
    """Every member or frame in turn. The libraries' own file classes pass over a cut or a damaged member."""
    decompressor, damaged = _decompressor(compression)
    for data in blocks:
        while data or not (decompressor.eof or decompressor.needs_input):
            if decompressor.eof:
                if not (data := data.lstrip(b"\0")):  # padding
                    break
                decompressor, _ = _decompressor(compression)
            try:
                block = decompressor.decompress(data, BLOCK)
            except damaged as error:
                raise refusal(url, f"the {compression} data is damaged ({error})", COPY_AGAIN) from None
            if block:
                yield block
            data = decompressor.unused_data if decompressor.eof else b""
    if not decompressor.eof:
        raise refusal(url, f"the {compression} data is cut short", COPY_AGAIN)


def _decompressor(compression: str) -> tuple[Any, Any]:
    """A fresh decompressor, and the error that it raises."""
    if compression == "gzip":
        from isal import igzip_lib

        return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), igzip_lib.IsalError
    if compression == "zstd":
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        # Large dumps are made with `zstd --long=31`.
        return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}), zstd.ZstdError
    if compression == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(), lzma.LZMAError


def codec_name(encoding: str) -> str:
    try:
        b"\0\0\0\0".decode(encoding)
    except (LookupError, ValueError):
        raise UsageError(f'There is no encoding "{encoding}". Use a name such as cp1252, gbk or shift_jis.') from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def transcode(blocks: Blocks, encoding: str, url: str) -> Blocks:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in blocks:
            if text := decoder.decode(block):
                line += text.count("\n")
                yield text.encode()
        yield decoder.decode(b"", final=True).encode()
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        way_out = "Name its encoding with --encoding, or copy it again if it is cut"
        raise refusal(url, f"line {line} is not valid {encoding}", way_out) from None


def with_line_feeds(blocks: Blocks) -> Blocks:
    """CRLF, and a carriage return alone, as LF."""
    after_return = False
    for block in blocks:
        if block:
            rest = block.removeprefix(b"\n") if after_return else block
            after_return = block.endswith(b"\r")
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
