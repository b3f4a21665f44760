"""Bytes by path or URL. Something missing raises FileNotFoundError; every other failure is a StorageError."""

import errno
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, BinaryIO

from prebake.errors import StorageError, UsageError
from prebake.files.addresses import censored, display, display_value, is_fixed, is_remote, redact, without_query
from prebake.files.base import Chunk, FileInfo, Location
from prebake.files.local import TEMPORARY, LocalFiles
from prebake.files.secrets import is_sealed, sealed, unsealed, with_secrets, without_secrets
from prebake.files.unstored import is_unstored, real_path

if TYPE_CHECKING:
    from prebake.files.remote import RemoteFiles

__all__ = [
    "TEMPORARY",
    "Chunk",
    "FileInfo",
    "Location",
    "censored",
    "display",
    "display_value",
    "is_fixed",
    "is_remote",
    "is_sealed",
    "is_unstored",
    "redact",
    "unsealed",
    "with_secrets",
    "without_query",
    "without_secrets",
]

_LOCAL = LocalFiles()


def _system(url: str) -> "LocalFiles | RemoteFiles":
    if not is_remote(url):
        return _LOCAL
    from prebake.files.remote import RemoteFiles

    return RemoteFiles()


def absolute(path: str | os.PathLike[str], folder: str = "") -> str:
    """A path or an address as the program holds it. Whatever a user gives must come through here.

    A relative path starts at `folder`. An address has its password and its query put aside; see `files.secrets`.
    """
    url = os.fspath(path).removeprefix("file://")
    if is_remote(url):
        return sealed(url)
    local = os.path.abspath(os.path.join(folder, os.path.expanduser(url)))
    if re.match(r"""(?is)[\s"'<]*(?:https?|s3a?|gc?s|hf):/.*[@?]""", url) and not os.path.exists(local):
        raise UsageError(
            "One of the paths given looks like a mistyped address. It is not shown, as it may hold a secret.\n"
            "Start it with its scheme and two slashes, as in https://, and pass it as a string: a Path drops a slash."
        )
    return local


def join(root: str, *names: str) -> str:
    """A path below `root`. The query of an HTTP address stays at the end."""
    base = without_query(root)
    return "/".join((base.rstrip("/"), *names)) + root[len(base) :]


def stat(url: str) -> FileInfo:
    """A file's present size and stamp. A folder raises IsADirectoryError."""
    if is_unstored(url):  # its name stands for its content
        return FileInfo(url, os.path.getsize(real_path(url)), "unstored-0")
    return _system(url).stat(url)


def stamp(url: str) -> FileInfo:
    """The same as `stat`, but where there is no file, the size is -1."""
    try:
        return stat(url)
    except (FileNotFoundError, IsADirectoryError):
        return FileInfo(url, -1, "")
    except StorageError as error:
        if getattr(error.__cause__, "errno", None) not in (errno.ENOTDIR, errno.ENAMETOOLONG):
            raise
        return FileInfo(url, -1, "")  # no file can have this name


def exists(url: str) -> bool:
    try:
        stat(url)
    except FileNotFoundError:
        return False
    except IsADirectoryError:
        pass
    return True


def names(url: str) -> list[str]:
    """The names directly inside a folder; none if it is missing."""
    return _system(url).names(url)


def walk(url: str) -> list[FileInfo]:
    """Every file below a folder, sorted by path; none if it is missing."""
    return sorted(_system(url).walk(url))


def glob(pattern: str) -> list[str]:
    """The files and folders that match, sorted. `**` crosses folders."""
    return sorted(_system(pattern).glob(pattern))


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """The bytes from `start` up to `stop`; fewer only where the file ends."""
    if is_unstored(url):
        return _LOCAL.read(real_path(url), start, stop)
    return _system(url).read(url, start, stop)


def reader(file: FileInfo) -> BinaryIO:
    """A seekable stream that fetches little more than what is read."""
    if is_unstored(file.url):
        return _LOCAL.reader(file._replace(url=real_path(file.url)))
    return _system(file.url).reader(file)


def locate(urls: Iterable[str]) -> dict[str, Location]:
    """Where those of these files that lie on the hub are served from. Each is asked about once in this process."""
    if not (fixed := [url for url in urls if is_fixed(url)]):
        return {}
    from prebake.files import remote

    return {url: location for url in fixed if (location := remote.locate(url))}


def learn(locations: Mapping[str, Location]) -> None:
    """Take over what `locate` gave in another process, so that this one need not ask the hub about these files."""
    for url, location in locations.items():
        from prebake.files import remote

        remote.learn(url, location)


def write(url: str, chunks: Iterable[Chunk], *, replace: bool = True) -> None:
    """Publish a file whole or not at all, making its folders. Without `replace`, a file already there stays."""
    _system(url).write(url, chunks, replace)


def remove(url: str) -> None:
    """Delete a file, if it is there."""
    _system(url).remove(url)
