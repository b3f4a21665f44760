"""How machines that share a folder divide a list of tasks: each claims the next one by creating a file.

One process leads. It takes over the tasks of any helper that has ended or died, so no task is lost. A claim only saves
work: if two processes build one task, they write the same bytes.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Self

from prebake import files
from prebake.files.local import explained
from prebake.order.arrays import batches
from prebake.readers import Task
from prebake.runtime.lease import Lease
from prebake.store.folder import WORK

_CLAIMS = f"{WORK}/claims"
_LOOK_SECONDS = 0.2  # between two looks at the other processes
_MOST_TOGETHER = 16  # tasks under one claim
_LARGEST_SHARE = 0.001  # of the input, at which a claim takes no further task


class Claim(Enum):
    """What a process learns when it asks for a task."""

    OURS = auto()  # nobody has had it before
    THEIRS = auto()
    LEFT = auto()  # another process had it and has gone, perhaps after building it


def claimed_together(tasks: Sequence[Task], order: Sequence[int]) -> dict[int, int]:
    """For each task, the one whose claim covers it. A long job claims several at once, as a file for each is slow."""
    sizes = [tasks[number].size for number in order]
    together = batches(sizes, sum(sizes) * _LARGEST_SHARE, _MOST_TOGETHER)
    return {number: order[batch.start] for batch in together for number in order[batch]}


class Claims:
    """The claims of one process on the list of tasks that `key` names. They hold until its `with` block ends.

    `draw` gives each task's number and whose it is to build. `together` comes from `claimed_together`; without it,
    each task has a claim of its own.
    """

    def __init__(self, output: str, key: str, together: Mapping[int, int] = {}) -> None:
        self._together = together
        self._asked: dict[str, Claim] = {}  # by the claim's path
        self._root = os.path.join(output, _CLAIMS)
        self._folder = os.path.join(self._root, key)
        self._name = os.urandom(8).hex()
        self._lease = self._lease_of(self._name)

    def __enter__(self) -> Self:
        self._lease.take()
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def _path(self, number: int) -> str:
        return f"{self._folder}/{self._together.get(number, number)}"

    def _claim(self, number: int) -> Claim:
        if (path := self._path(number)) not in self._asked:
            self._asked[path] = self._create(path)
        return self._asked[path]

    def _create(self, path: str) -> Claim:
        with explained("write", path):
            try:
                with open(path, "x") as file:
                    file.write(self._name)
            except FileExistsError:
                return Claim.THEIRS
            except FileNotFoundError:  # a leader has ended and removed all claims
                return Claim.LEFT
        return Claim.OURS

    def _lease_of(self, name: str) -> Lease:
        return Lease(os.path.join(self._root, f"{name}.lease"))


class LeadersClaims(Claims):
    """Draws every task in the end. One that a helper had claimed comes again once that helper is gone."""

    def __enter__(self) -> Self:
        with explained("write", self._folder):
            os.makedirs(self._folder, exist_ok=True)
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        shutil.rmtree(self._root, ignore_errors=True)

    def draw(self, numbers: Iterable[int], stopped: Callable[[], bool]) -> Iterator[tuple[int, Claim]]:
        helpers: dict[str, tuple[Lease, list[int]]] = {}

        def left_by_helpers() -> Iterator[tuple[int, Claim]]:
            for name, (lease, claimed) in list(helpers.items()):
                if lease.is_free():
                    del helpers[name]
                    yield from ((number, Claim.LEFT) for number in claimed)

        looked = time.monotonic()
        for number in numbers:
            if (claim := self._claim(number)) is Claim.THEIRS:
                if (name := self._owner(number)) not in helpers:
                    helpers[name] = self._lease_of(name), []
                helpers[name][1].append(number)
            yield number, claim
            if time.monotonic() - looked > _LOOK_SECONDS:
                yield from left_by_helpers()
                looked = time.monotonic()
        while helpers and not stopped():
            yield from left_by_helpers()
            time.sleep(_LOOK_SECONDS / 4 if helpers else 0)

    def _owner(self, number: int) -> str:
        for pause in (0, _LOOK_SECONDS):  # a claim is empty for a moment, or for good if its owner died just then
            time.sleep(pause)
            with suppress(FileNotFoundError):
                if name := files.read(self._path(number)):
                    return name.decode(errors="replace")
        return "nobody"


class HelpersClaims(Claims):
    """Draws the tasks that nobody has claimed, for as long as `wanted` says that the leader is at work."""

    def __init__(self, output: str, key: str, wanted: Callable[[], bool], together: Mapping[int, int] = {}) -> None:
        super().__init__(output, key, together)
        self._wanted = wanted
        self.exhausted = False  # True once every task has been claimed

    def is_open(self) -> bool:
        """Whether a leader is dealing out these very tasks."""
        return os.path.isdir(self._folder)

    def draw(self, numbers: Iterable[int], stopped: Callable[[], bool]) -> Iterator[tuple[int, Claim]]:
        looked = time.monotonic()
        for number in numbers:
            if time.monotonic() - looked > _LOOK_SECONDS:
                if stopped() or not self.is_open() or not self._wanted():
                    return
                looked = time.monotonic()
            yield number, self._claim(number)
        self.exhausted = True
