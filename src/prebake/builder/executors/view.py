"""Whether another machine finds, under the same paths, the inputs and the output folder that this one does."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from prebake import files
from prebake.errors import PrebakeError, StorageError
from prebake.files import FileInfo
from prebake.identity import checksum_of
from prebake.store.folder import WORK

_WAY_OUT = "Mount it at the same path on every node, or use a bucket and give every node its credentials."
_EDGE = 4096  # bytes that are compared at each end of a file


@dataclass(frozen=True)
class View:
    """What the driver sees, for another machine to compare."""

    output: str
    marker: str  # a file in the output that only this run can have written
    inputs: dict[str, str]  # a sample of the files, and how each looks

    def check(self, node: str) -> None:
        """Raise a StorageError that names `node` unless this process sees the same."""
        for url, expected in self.inputs.items():
            with _reported(node, f"cannot read the input {files.redact(url)}"):
                found = _look_at(url)
            if found != expected:
                raise StorageError(
                    f"{node} has another file than the driver at {files.redact(url)}: "
                    f"its size, time or content differs.\n{_WAY_OUT}"
                )
        with _reported(node, f"does not see the driver's output folder {files.redact(self.output)}"):
            files.read(self.marker)
        with _reported(node, f"cannot write to {files.redact(self.output)}"):
            files.write(reply := f"{self.marker}-{os.urandom(8).hex()}", [b"\n"])
            files.remove(reply)


@contextmanager
def own_view(output: str, listed: Sequence[Sequence[FileInfo]]) -> Iterator[View]:
    """This machine's view, which others can check until the block ends. `listed` holds each source's files."""
    urls = [url for source in listed for url in _sample(source)]
    with _reported("The driver", "lost an input"):
        inputs = {url: _look_at(url) for url in urls}
    marker = files.join(output, WORK, f"view-{os.urandom(8).hex()}")
    files.write(marker, [b"\n"])
    try:
        yield View(output, marker, inputs)
    finally:
        with suppress(StorageError):
            files.remove(marker)


def _sample(listed: Sequence[FileInfo]) -> list[str]:
    """Files from all over a source. Mounts go by folder, and a bucket is the same from everywhere."""
    local = [file.url for file in listed if not files.is_remote(file.url)]
    by_folder = {os.path.dirname(url): url for url in local}
    # A file of a commit on the hub cannot differ, and looking at it would cost every worker an API call.
    remote = (file.url for file in listed if files.is_remote(file.url) and not files.is_fixed(file.url))
    by_bucket = {url.split("/")[2]: url for url in remote}
    groups = (local, list(by_folder.values()), list(by_bucket.values()))
    return [url for urls in groups for url in urls[:: len(urls) // 32 + 1]]


def _look_at(url: str) -> str:
    file = files.stat(url)
    if files.is_remote(url):
        return f"{file.size} {file.stamp}"
    # Not the stamp: inodes differ between the mounts of some shared file systems.
    edges = files.read(url, 0, _EDGE) + files.read(url, max(0, file.size - _EDGE))
    return f"{file.size} {int(os.path.getmtime(url))} {checksum_of(edges)}"


@contextmanager
def _reported(node: str, problem: str) -> Iterator[None]:
    try:
        yield
    except OSError:
        raise StorageError(f"{node} {problem}.\n{_WAY_OUT}") from None
    except PrebakeError as error:
        raise StorageError(f"{node} {problem}.\n{error}") from None
