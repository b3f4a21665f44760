"""The ranks on one cache read the same files, also if a file arrives between their calls.

The first to open a stream writes down its files, and holds a lease for as long as its rows live. Others that open the
same stream meanwhile take that list. Ranks all make the same calls, so "the same" is the same call in each process: a
process that opens a stream a second time sees the files as they are then.
"""

import logging
import os
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import Self

import msgspec

from prebake import files, identity
from prebake.builder.inputs import list_inputs
from prebake.errors import DataError, first_few
from prebake.files import FileInfo
from prebake.recipe.schema import Recipe, Split
from prebake.runtime.lease import LEASE_SECONDS, Lease
from prebake.runtime.processes import this_machine
from prebake.store.folder import WORK
from prebake.store.sealed import read_sealed, seal

_FOLDER = f"{WORK}/listings"
_calls: Counter[str] = Counter()  # how often this process has opened each stream


class _Listing(msgspec.Struct):
    lease: str  # the checksum of its writer's lease, which tells it from one that an ended process left
    machine: str
    files: list[dict[str, tuple[int, str]]]  # for each source, each file's size and stamp by `_name`


class SharedListing:
    """Agrees on a stream's files with the other ranks. As a context, it lets go of its lease if opening fails."""

    def __init__(self, cache: str, recipe: Recipe, split: Split) -> None:
        self.left_out: frozenset[str] = frozenset()  # the files that came too late, for `list_without`
        self._cache, self._recipe = cache, recipe
        stream = identity.key_of(identity.unsigned(msgspec.structs.replace(recipe, folder="", tokenizer=None)), split)
        _calls[cache + stream] += 1
        self._path = files.join(cache, _FOLDER, f"{stream}-{_calls[cache + stream]}")
        self._lease = Lease(f"{self._path}.lease")
        self._holder: int | None = None  # this process, once it holds the lease

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error:
            self._release()

    def keep_for(self, order: object) -> None:
        """Let other ranks take this list for as long as `order` lives."""
        weakref.finalize(order, self._release)

    def agree(self, listed: list[list[FileInfo]]) -> list[list[FileInfo]]:
        """The files to read, given those that this process has just found."""
        own = [{_name(file): (file.size, file.stamp) for file in some} for some in listed]
        first = self._first(own)
        return listed if first is None or first.files == own else self._adopt(first)

    def _first(self, own: list[dict[str, tuple[int, str]]]) -> _Listing | None:
        """The list of a live process that came earlier. If there is none, `own` is written down instead."""
        first_seen = None
        while not self._lease.take():
            with suppress(FileNotFoundError):
                renewed = os.stat(self._lease.path).st_mtime
                first_seen = first_seen or renewed
                # A lease that looks old was left on another machine, or that machine's clock differs. Waiting tells.
                alive = abs(time.time() - renewed) < LEASE_SECONDS or renewed != first_seen
                if alive and (first := read_sealed(self._path, _Listing)) and first.lease == self._lease_checksum():
                    return first
            time.sleep(0.02)
        self._holder = os.getpid()
        files.write(self._path, [seal(_Listing(self._lease_checksum(), this_machine(), own))])
        return None

    def _adopt(self, first: _Listing) -> list[list[FileInfo]]:
        agreed, late = [], []
        compared = 2 if first.machine == this_machine() else 1  # on some mounts, stamps differ between machines
        # Listed again, since this process may have looked before the first did.
        listed = list_inputs(self._recipe, self._cache, renew=False)
        for source, found, known in zip(self._recipe.sources, listed, first.files, strict=True):
            present = {_name(file): file for file in found}
            for name, facts in known.items():
                if not (file := present.get(name)) or (file.size, file.stamp)[:compared] != facts[:compared]:
                    what = f"{files.display(file.url)} has changed" if file else f'Source "{source.name}" lost a file'
                    raise DataError(
                        f"{what} since another process opened this stream in {files.display(self._cache)}, so the two "
                        "would read different rows.\nStart all ranks anew. If that is another job, use another cache."
                    )
            agreed.append([file for name, file in present.items() if name in known])
            late += [(source.name, file) for name, file in present.items() if name not in known]
        if late:
            self.left_out = frozenset(source + _name(file) for source, file in late)
            names = first_few([files.display(file.url) for _, file in late], 1)
            logging.getLogger("prebake").warning(
                f"Left out: {names}, which arrived after another process had opened this "
                "stream. All ranks read the files that the first one found; the next run takes the new ones too."
            )
        return agreed

    def _lease_checksum(self) -> str:
        return identity.checksum_of(files.read(self._lease.path))

    def _release(self) -> None:
        if self._holder == os.getpid():  # not in a forked copy
            with suppress(OSError):
                os.unlink(self._path)
            self._lease.release()


def list_without(recipe: Recipe, cache: str, left_out: frozenset[str]) -> list[list[FileInfo]]:
    """The files of each source, less those in a `SharedListing.left_out`."""
    return [
        [file for file in found if source.name + _name(file) not in left_out]
        for source, found in zip(recipe.sources, list_inputs(recipe, cache, renew=False), strict=True)
    ]


def _name(file: FileInfo) -> str:
    return identity.key_of(identity.unsigned(file.url))  # an address may hold a secret
