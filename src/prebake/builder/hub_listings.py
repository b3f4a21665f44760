"""What the Hugging Face hub listed for a source, kept in the output folder.

A commit's files never change, so a later run only asks which commit its revision names, and the ranks of a job share
even that answer. Where the hub cannot be reached, the last answer stands.
"""

import logging
import time
from contextlib import suppress
from functools import partial

import msgspec

from prebake import files, identity
from prebake.builder.output import reserve
from prebake.errors import DataError, StorageError, UsageError
from prebake.files import FileInfo
from prebake.readers.listing import list_on_hub
from prebake.recipe.schema import Source
from prebake.runtime.lease import Lease
from prebake.runtime.rank import launched_rank
from prebake.store.folder import WORK
from prebake.store.sealed import read_json

SHARED_SECONDS = 60.0  # for so long, the hub's answer to one rank also serves the others
_ATTEMPTS = 2  # at reaching the hub, where there is a listing to fall back on
_POLL_SECONDS = 0.2


class _Listing(msgspec.Struct):
    commits: dict[str, str]  # from each repository's address with its revision as written, to that with the commit
    files: list[FileInfo]


def list_once(output: str, source: Source, *, renew: bool = True, optional: bool = False) -> list[FileInfo]:
    """The files of a source on the hub, for a process that prepares or streams into `output`.

    Without `renew`, the hub is asked only if the folder has no listing. With `optional`, a split that the dataset
    lacks has no files, and that answer is kept too.
    """
    path = files.join(output, WORK, "hub", f"{identity.listing_key(source)}{'.optional' * optional}.json")
    renewed = partial(_renewed, output, path, source, optional)
    if not renew and (kept := _read(path)):
        return kept.files
    if launched_rank()[1] == 1 or files.is_remote(output):
        return renewed().files
    lease, asked_at = Lease(f"{path}.lease"), f"{path}.time"
    holding = False
    try:
        while not (_is_recent(asked_at) and (listing := _read(path))):
            if holding:
                listing = renewed()
                files.write(asked_at, [str(time.time()).encode()])
                break
            try:
                if not files.exists(files.join(output, WORK)):
                    reserve(output)
                holding = lease.take()
            except StorageError:  # the folder cannot be written to, so each rank asks for itself
                return renewed().files
            time.sleep(0 if holding else _POLL_SECONDS)
    finally:
        lease.release()
    return listing.files


def _renewed(output: str, path: str, source: Source, optional: bool) -> _Listing:
    """The kept listing if its commits are still those of the source's revisions, or else a new one."""
    from prebake.files.remote import at_commit

    kept = _read(path)
    commits = _present_commits(kept, source) if kept else {}
    if kept and commits == kept.commits:
        return kept

    def pin(repository: str) -> str:
        if repository not in commits:
            commits[repository] = at_commit(repository)
        return commits[repository]

    try:
        listing = _Listing(commits, list_on_hub(source, pin))
    except (UsageError, DataError):
        if not (optional and commits):  # without a commit, nothing would ever renew the answer
            raise
        listing = _Listing(commits, [])
    with suppress(StorageError, UsageError):  # if the folder is needed and will not do, the build says so
        reserve(output)
        files.write(path, [identity.canonical(listing)])
    return listing


def _present_commits(kept: _Listing, source: Source) -> dict[str, str]:
    from prebake.files.remote import at_commit
    from prebake.files.remote.client import Unreachable

    try:
        return {repository: at_commit(repository, _ATTEMPTS) for repository in kept.commits}
    except FileNotFoundError:  # listing anew says what is missing
        return {}
    except Unreachable as error:
        logging.getLogger("prebake").warning(
            f'{str(error).splitlines()[0]} Source "{source.name}" is taken as it was when last listed, at '
            f"{', '.join(kept.commits.values())}."
        )
        return kept.commits


def _read(path: str) -> _Listing | None:
    with suppress(StorageError):
        return read_json(path, _Listing)
    return None


def _is_recent(asked_at: str) -> bool:
    try:
        return abs(time.time() - float(files.read(asked_at))) < SHARED_SECONDS  # machines' clocks differ
    except (FileNotFoundError, StorageError, ValueError):
        return False
