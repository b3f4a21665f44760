"""What the stores have in common: a client makes one attempt, and `retried` decides about the next."""

import os
import random
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from prebake.errors import PrebakeError, StorageError, UsageError, printable
from prebake.files.base import FileInfo, display, redact

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE = 0.25  # seconds; it doubles with each attempt
TIMEOUT = 30.0  # seconds without a byte, however long the whole transfer takes
_LONGEST_PAUSE = 300.0
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_TRY_LATER = "Check the address, the network and the store, then run again; what is finished is kept."


class Reply(NamedTuple):
    data: bytes
    size: int | None = None  # of the whole file, where the store tells
    stamp: str | None = None


class Listing(NamedTuple):
    files: list[FileInfo]
    folders: list[str]
    next_page: str | None


class Refused(Exception):
    """Asking again would not help."""

    def __init__(self, cause: str, way_out: str) -> None:
        super().__init__(cause)
        self.way_out = way_out


class Failed(Exception):
    """Asking again may help."""

    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Client:
    """One process's connection to one kind of store. Any error but FileNotFoundError and Refused is retried."""

    def stat(self, url: str) -> FileInfo:
        raise NotImplementedError

    def get(self, url: str, start: int, stop: int | None, stamp: str | None = None) -> Reply:
        """A range, cut only by the file's end. `stamp` is the version wanted, should the client hold a copy of it."""
        raise NotImplementedError

    def get_around(self, url: str, start: int, stop: int) -> tuple[int, bytes]:
        """An offset and the bytes from there: the range, or the whole file where the store sends no less."""
        return start, self.get(url, start, stop).data

    def list(self, folder: str, prefix: str, deep: bool, page: str | None) -> Listing:
        """One page of what lies in a folder. `prefix` starts the names wanted; others may come too."""
        raise NotImplementedError

    def pin(self, file: FileInfo) -> FileInfo:
        """An address that keeps its present content, where the store has those, with the present stamp."""
        return file

    def put(self, url: str, body: bytes | str, replace: bool) -> None:
        """Publish bytes, or the local file at a path."""
        raise _read_only(url)

    def delete(self, url: str) -> None:
        raise _read_only(url)


def _read_only(url: str) -> UsageError:
    return UsageError(f"Cannot write to {display(url)}.\nWrite to a folder, or to s3:// or gs://.")


def retried(action: str, url: str, attempt: Callable[[], T]) -> T:
    """Errors are raised outside the handlers, so that they chain no client's error, which may hold credentials."""
    for number in range(1, ATTEMPTS + 1):
        pause = FIRST_PAUSE * 2 ** (number - 1) * random.SystemRandom().uniform(0.5, 1)  # spares the user's generator
        try:
            return attempt()
        except (PrebakeError, IsADirectoryError):
            raise
        except FileNotFoundError:
            last: Exception = FileNotFoundError(2, "No such file", display(url))
            break
        except Refused as error:
            last = StorageError(f"Cannot {action} {display(url)}: {_cause(error, url)}.\n{error.way_out}")
            break
        except Exception as error:
            pause = max(pause, error.pause if isinstance(error, Failed) else 0)
            last = StorageError(
                f"Cannot {action} {display(url)} after {number} attempts; the last: {_cause(error, url)}.\n{_TRY_LATER}"
            )
        if number < ATTEMPTS:
            time.sleep(min(pause, _LONGEST_PAUSE))
    raise last


def _cause(error: Exception, url: str) -> str:
    if isinstance(error, Refused | Failed):
        text = str(error)
    elif "timeout" in type(error).__name__.lower():
        text = f"no answer for {TIMEOUT:g} seconds"
    else:
        text = f"{type(error).__name__}: {error}".removesuffix(": ")
    query = url.partition("?")[2] if url.startswith("http") else ""
    for secret in (*map(os.environ.get, _SECRETS), query, *(pair.partition("=")[2] for pair in query.split("&"))):
        if secret and len(secret) >= 8:  # a shorter one would match ordinary words
            text = text.replace(secret, "***")
    return printable(" ".join(redact(text).split())[:300].rstrip("."))


def status_error(status: int, detail: str, denied: str, retry_after: str | None = None) -> Exception:
    """What an HTTP status of 300 or more means. `denied` is the way out of a denial."""
    cause = f"HTTP {status} {detail}".strip()
    if status in (404, 410):
        return FileNotFoundError()
    if status in (401, 403):
        return Refused(f"access is denied ({cause})", denied)
    if status in (408, 409, 425, 429, 499) or (status >= 500 and status != 501):
        return Failed(cause, float(retry_after) if retry_after and retry_after.isdecimal() else 0.0)
    return Refused(f"the store answers {cause}", "Check the address and the store's settings.")


def range_header(start: int, stop: int | None) -> dict[str, str]:
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop is not None else {}


def ranged(data: bytes, content_range: str | None, start: int, stop: int | None, stamp: str | None) -> Reply:
    """The reply to a range request, once it is sure to be all of that range."""
    if content_range is None:  # the whole file
        return Reply(data[start:stop], len(data), stamp)
    span, _, total = content_range.removeprefix("bytes").strip(" =").partition("/")
    first, last = map(int, span.split("-"))
    if first != start or len(data) != last + 1 - first or (stop is not None and last >= stop):
        raise Failed(f"asked for the bytes from {start}, got {len(data)} bytes marked {content_range}")
    size = int(total) if total.isdecimal() else None
    if size is not None and last + 1 != (size if stop is None else min(stop, size)):
        raise Failed(f"the reply stops early, at {content_range}")
    return Reply(data, size, stamp)


def split_bucket(url: str) -> tuple[str, str]:
    """Bucket and key. A key may hold `?` and `#`."""
    bucket, _, key = url.partition("://")[2].partition("/")
    if not bucket:
        raise UsageError(f"{display(url)} names no bucket.\nWrite it like {urlsplit(url).scheme}://bucket/folder.")
    return bucket, key


def bucket_listing(folder: str, objects: Iterable[FileInfo], prefixes: Iterable[str], page: str | None) -> Listing:
    """A listing from a bucket's keys. One that ends in a slash only marks a folder."""
    root = f"{folder.partition('://')[0]}://{split_bucket(folder)[0]}/"
    found = [file._replace(url=root + file.url) for file in objects if not file.url.endswith("/")]
    return Listing(found, [root + prefix.removesuffix("/") for prefix in prefixes], page)
