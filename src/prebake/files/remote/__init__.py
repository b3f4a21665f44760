"""Files in buckets, on web servers and on the Hugging Face hub."""

import importlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any, BinaryIO, TypeVar, cast

from prebake.errors import StorageError, UsageError
from prebake.files.addresses import WILDCARD, display, is_web, matches
from prebake.files.base import Chunk, FileInfo, Location, RangeReader
from prebake.files.local import explained
from prebake.files.remote.client import ATTEMPTS, Client, Failed, Listing, retried

T = TypeVar("T")

_MODULES = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "http": "http", "https": "http", "hf": "hub"}
_ACCOUNT = (
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_PROFILE",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "STORAGE_EMULATOR_HOST",
    "HF_ENDPOINT",
    "HF_TOKEN",
)
_LARGEST_IN_MEMORY = 64 * 2**20

# A forked child keeps its parent's clients, unused: dropping one would close connections that the parent is using.
_clients: dict[tuple[Any, ...], Client] = {}


def _client(url: str) -> Client:
    scheme = url.partition("://")[0]
    if not (name := _MODULES.get(scheme.lower())):
        raise UsageError(
            f"{display(url)}: {scheme}:// is not supported.\n"
            "Use s3://, gs://, https:// or hf://, or mount the store as a folder."
        )
    key = (os.getpid(), name, *map(os.environ.get, _ACCOUNT))
    if key not in _clients:
        module = importlib.import_module(f"{__name__}.{name}")
        _clients.setdefault(key, getattr(module, f"{name.capitalize()}Client")())
    return _clients[key]


def _ask(action: str, url: str, attempt: Callable[[Client], T]) -> T:
    return retried(action, url, lambda: attempt(_client(url)))


class RemoteFiles:
    def stat(self, url: str) -> FileInfo:
        try:
            return _ask("read", url, lambda client: client.stat(url))
        except FileNotFoundError:
            if is_web(url) or not any(page.files or page.folders for page in _pages(url)):
                raise
        raise IsADirectoryError(display(url))

    def names(self, url: str) -> list[str]:
        return list(dict.fromkeys(child.rpartition("/")[2] for child, _ in _children(url)))

    def walk(self, url: str) -> list[FileInfo]:
        return [file for page in _pages(url, deep=True) for file in page.files]

    def glob(self, pattern: str) -> set[str]:
        if is_web(pattern) and "*" in pattern.partition("?")[0]:
            raise UsageError(f"Cannot match {display(pattern)}: a web server lists nothing.\nGive each file's address.")
        wildcard = WILDCARD.search(pattern)
        if is_web(pattern) or not wildcard:
            with suppress(FileNotFoundError):
                with suppress(IsADirectoryError):
                    self.stat(pattern)
                return {pattern}
            return set()
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        if folder.endswith(":/"):
            raise UsageError(f"Cannot match {display(pattern)}: a bucket's name takes no wildcard.\nName the bucket.")
        return set(_expand(folder, pattern[len(folder) + 1 :].rstrip("/").split("/")))

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        return _ask("read", url, lambda client: client.get(url, start, stop)).data

    def reader(self, file: FileInfo) -> BinaryIO:
        pinned = _pinned(file)

        def fetch(start: int, stop: int, client: Client) -> bytes:
            data, size, stamp = client.get(pinned.url, start, stop, file.stamp)
            if not data or size not in (None, file.size) or (stamp or pinned.stamp) != file.stamp:
                raise StorageError(f"{display(file.url)} changed while it was being read.\nRun again once it is final.")
            if len(data) != stop - start:
                raise Failed(f"{len(data)} bytes came instead of {stop - start}")
            return data

        stream = RangeReader(lambda start, stop: _ask("read", file.url, partial(fetch, start, stop)), file.size)
        return cast(BinaryIO, stream)

    def write(self, url: str, chunks: Iterable[Chunk], replace: bool) -> None:
        rest, held = iter(chunks), bytearray()
        for chunk in rest:
            held += chunk
            if len(held) > _LARGEST_IN_MEMORY:
                with explained("write", tempfile.gettempdir()), tempfile.NamedTemporaryFile() as spool:
                    spool.writelines(chain([held], rest))
                    spool.flush()
                    return _put(url, spool.name, replace)
        return _put(url, bytes(held), replace)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            _ask("remove", url, lambda client: client.delete(url))


def read_around(url: str, start: int, stop: int) -> tuple[int, bytes]:
    """An offset and the bytes from there: the range, or all of a file whose server ignores ranges.

    For callers that hold checksums, as such a server's reply may be cut short unnoticed.
    """
    return _ask("read", url, lambda client: client.get_around(url, start, stop))


def at_commit(url: str, attempts: int = ATTEMPTS) -> str:
    """An address on the hub, at the commit that its revision names now. It takes one API call, or none for a commit."""
    return retried("read", url, lambda: _client(url).at_commit(url), attempts)


def locate(url: str) -> Location | None:
    """Where a file on the hub is served from. A process that `learn`s this need not ask the hub itself."""
    with suppress(FileNotFoundError):  # whoever reads the file will say so
        return _ask("read", url, lambda client: client.locate(url))
    return None


def learn(url: str, location: Location) -> None:
    """Read a file from where another process has found it, for as long as that works."""
    _client(url).learn(url, location)


@lru_cache(maxsize=256)
def _pinned(file: FileInfo) -> FileInfo:
    return _ask("read", file.url, lambda client: client.pin(file))


def _put(url: str, body: bytes | str, replace: bool) -> None:
    with suppress(FileNotFoundError):
        return _ask("write", url, lambda client: client.put(url, body, replace))
    raise StorageError(f"Cannot write {display(url)}: there is no such bucket.\nCreate it, or correct its name.")


def _pages(url: str, prefix: str = "", deep: bool = False) -> Iterator[Listing]:
    folder, page = url.rstrip("/"), None

    def next_page(client: Client) -> Listing:
        return client.list(folder, prefix, deep, page)

    while True:
        try:
            listing = _ask("list", url, next_page)
        except FileNotFoundError:
            if page:  # half a listing must not pass for the whole
                raise StorageError(f"{display(url)} vanished while it was being listed.\nRun again.") from None
            return
        yield listing
        if not (page := listing.next_page):
            return


def _children(url: str, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Each address directly inside a folder, and whether it is a folder."""
    for page in _pages(url, prefix):
        yield from ((file.url, False) for file in page.files)
        yield from ((folder, True) for folder in page.folders)


def _expand(folder: str, parts: list[str]) -> Iterator[str]:
    if parts[0] == "**":
        paths = {tuple(file.url[len(folder) + 1 :].split("/")) for file in RemoteFiles().walk(folder)}
        paths |= {path[:depth] for path in paths for depth in range(1, len(path))}
        yield from ("/".join((folder, *path)) for path in paths if matches(path, parts))
        return
    for child, is_folder in _children(folder, WILDCARD.split(parts[0])[0]):
        if matches((child.rpartition("/")[2],), parts[:1]):
            if len(parts) == 1:
                yield child
            elif is_folder:
                yield from _expand(child, parts[1:])
