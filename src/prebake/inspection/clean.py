"""Remove the files that no kept version of a dataset lists, and on request its earlier versions."""

import heapq
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from prebake import files
from prebake.builder.once import folder_lease
from prebake.builder.watching import forget_watch_lists
from prebake.errors import PrebakeError, StorageError
from prebake.files import FileInfo
from prebake.files.local import is_out_of_space
from prebake.store.manifest import read_manifest
from prebake.store.outline import RECEIPTS, BuiltUnit, Receipt, outline_path
from prebake.store.sealed import read_sealed
from prebake.store.unfinished import read_started
from prebake.store.versions import earlier_versions, read_version, unused_files, used_paths, version_path

_BUILDERS = ("builder", "stream")  # the roles of those who write shards


class Unused(NamedTuple):
    """What cleaning removes."""

    versions: list[str]
    files: list[FileInfo]  # with those versions' manifests


def clean(output: str, keep: Sequence[str] | None = None, *, dry_run: bool = False) -> Unused:
    """Remove what neither the present version nor those in `keep` need. None keeps every version.

    A running build is noticed and refused. Readers leave no trace, so the user must make sure that none needs them.
    """
    read_manifest(output)
    gone = None
    with ExitStack() as held:
        if not (dry_run or files.is_remote(output)):
            try:
                _exclude_builders(output, held)
            except StorageError as error:
                if not is_out_of_space(error.__cause__):
                    raise
                held.close()
                gone = _make_room(output, keep)
                _exclude_builders(output, held)
        unused, used = _find_unused(output, keep)
        if not dry_run:
            _remove(output, unused, used)
        return gone or unused


def _exclude_builders(output: str, held: ExitStack, roles: Sequence[str] = _BUILDERS) -> None:
    for lease in (folder_lease(output, role) for role in roles):
        if not lease.take():
            raise PrebakeError(f"A prepare or a stream is at work in {files.display(output)}.\nClean once it ends.")
        held.callback(lease.release)


def _make_room(output: str, keep: Sequence[str] | None) -> Unused:
    """On a full disk no lease can be written, so remove a little without one. Returns all that can go."""
    for role in _BUILDERS:
        with suppress(StorageError), ExitStack() as held:  # a lease that cannot be written is held by nobody
            _exclude_builders(output, held, [role])
    unused, _ = _find_unused(output, keep)
    for version in unused.versions:
        files.remove(files.join(output, version_path(version)))
    for file in heapq.nlargest(2, unused.files, key=lambda file: file.size):
        files.remove(file.url)
    return unused


def _find_unused(output: str, keep: Sequence[str] | None) -> tuple[Unused, set[str]]:
    """What can go, and the paths of what stays."""
    present, earlier = read_manifest(output), earlier_versions(output)
    keep = earlier if keep is None else keep
    used = used_paths(output, [present, *(read_version(output, version) for version in keep)])
    used.update(map(version_path, keep))
    used.update([outline_path(started.outline)] if (started := read_started(output)) else [])
    versions = [version for version in earlier if version not in (*keep, present.checksum)]
    return Unused(versions, list(unused_files(output, used))), used


def _remove(output: str, unused: Unused, used: set[str]) -> None:
    # What lists a file goes before the file, so that a kill leaves no version that opens and cannot be read.
    for version in unused.versions:
        files.remove(files.join(output, version_path(version)))
    companions = set(used)
    for file in files.walk(files.join(output, RECEIPTS)):
        receipt = read_sealed(file.url, Receipt)
        # No manifest lists a shard without documents, but a follower needs its receipt.
        if receipt and _paths(unit for unit in receipt.units if unit.has_documents) <= used:
            companions |= _paths(receipt.units)
        else:
            files.remove(file.url)
    forget_watch_lists(output, companions)
    for file in unused.files:
        files.remove(file.url)


def _paths(units: Iterable[BuiltUnit]) -> set[str]:
    return {file.path for unit in units for file in unit.shard.files()}
